// Collectives between the processes of one host, through a shared file. Each rank posts a chunk and reads everyone's.
#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>

#include "backend.h"
#include "waiting.h"

namespace llmc {
namespace {

constexpr int64_t kChunkBytes = 128 << 10;
constexpr int64_t kBusyWait = 5000, kPatience = 200000;  // nanoseconds
constexpr timespec kLivenessInterval{0, 20000000};

// One rank's part of the file, which starts as zeros.
struct Mailbox {
  alignas(128) Signal posted;  // how many exchanges it has posted
  // Two suffice: a rank posts exchange n + 2 only after all have posted n + 1, which they do after reading n.
  alignas(128) char chunks[2][kChunkBytes];
};

struct Group {
  Mailbox* mailboxes;
  int file, rank, ranks;
  uint32_t exchange;
} group;

[[noreturn]] void fail(const std::string& what, int error) { throw std::runtime_error(what + ": " + strerror(error)); }

// Each rank locks its own byte of the file before its first post. The kernel drops the lock when the process dies.
flock lock_of(int rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

bool has_died(int rank) {
  flock lock = lock_of(rank);
  const bool joined = group.mailboxes[rank].posted.value != 0 || group.exchange != 1;
  return joined && fcntl(group.file, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

void post(const void* data, int64_t bytes) {
  if (!group.mailboxes) throw std::runtime_error("a collective ran before the ranks were connected");
  Mailbox& mine = group.mailboxes[group.rank];
  memcpy(mine.chunks[++group.exchange % 2], data, bytes);
  mine.posted.value = group.exchange;
  mine.posted.wake();
}

// Waits for a rank's chunk of the current exchange.
const char* receive(int rank) {
  Signal& posted = group.mailboxes[rank].posted;
  const uint32_t behind = group.exchange - 1;
  const auto arrived = [&] { return posted.value.load(std::memory_order_acquire) != behind; };
  for (spin_until(arrived, kBusyWait, kPatience); !arrived();) {
    posted.sleep(behind, &kLivenessInterval);
    // Any rank, not only the awaited one: that may be stuck because of another, and the first to die is to be named.
    for (int peer = 0; peer < group.ranks && !arrived(); ++peer) {
      if (peer != group.rank && has_died(peer) && group.mailboxes[peer].posted.value == behind) {
        throw std::runtime_error("rank " + std::to_string(peer) + " has died");
      }
    }
  }
  return group.mailboxes[rank].chunks[group.exchange % 2];
}

}  // namespace

// A file without a name, so that a crash leaves nothing behind. It lasts as long as this process.
void new_address(char (&text)[512]) {
  const int file = memfd_create("llmc-collectives", MFD_CLOEXEC);
  if (file < 0) fail("cannot create memory for the ranks to share", errno);
  snprintf(text, sizeof text, "/proc/%d/fd/%d", int(getpid()), file);
}

// Returns when every rank has connected.
void connect(const char* address, int rank, int ranks) {
  if (rank < 0 || rank >= ranks) throw std::runtime_error("a rank is outside its group");
  if (group.mailboxes) {
    munmap(group.mailboxes, sizeof(Mailbox) * group.ranks);
    close(group.file);
    group = {};
  }
  const int file = open(address, O_RDWR | O_CLOEXEC);
  if (file < 0) fail(std::string("cannot open ") + address, errno);
  const int64_t bytes = sizeof(Mailbox) * ranks;
  flock lock = lock_of(rank);
  int error = posix_fallocate(file, 0, bytes);  // now, or a full file system would raise SIGBUS later
  if (!error && fcntl(file, F_OFD_SETLK, &lock)) error = errno;
  void* mapped = error ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) {
    if (!error) error = errno;
    close(file);
    fail("rank " + std::to_string(rank) + " cannot share " + address, error);
  }
  group = {static_cast<Mailbox*>(mapped), file, rank, ranks, 0};
  post("", 0);
  for (int peer = 0; peer < ranks; ++peer) receive(peer);
}

// Every rank adds in the order of the ranks.
void all_reduce(const AllReduce& op, Scratch) {
  const int64_t count = int64_t(op.rows) * op.width;
  constexpr int64_t kChunk = kChunkBytes / sizeof(float);
  for (int64_t start = 0; start < count; start += kChunk) {
    const int64_t size = count - start < kChunk ? count - start : kChunk;
    post(op.x + start, size * sizeof(float));
    float* __restrict sums = op.out + start;
    memcpy(sums, receive(0), size * sizeof(float));
    for (int rank = 1; rank < group.ranks; ++rank) {
      const float* terms = reinterpret_cast<const float*>(receive(rank));
      for (int64_t i = 0; i < size; ++i) sums[i] += terms[i];
    }
  }
}

void all_gather(const AllGather& op, Scratch) {
  const int64_t row_bytes = op.row_bytes, total = op.rows * row_bytes;
  for (int64_t start = 0; start < total; start += kChunkBytes) {
    const int64_t end = total - start < kChunkBytes ? total : start + kChunkBytes;
    post(static_cast<const char*>(op.x) + start, end - start);
    for (int rank = 0; rank < group.ranks; ++rank) {
      const char* chunk = receive(rank);
      for (int64_t at = start, size; at < end; at += size) {
        const int64_t row = at / row_bytes, offset = at % row_bytes;
        size = row_bytes - offset < end - at ? row_bytes - offset : end - at;
        char* to = static_cast<char*>(op.out) + (row * group.ranks + rank) * row_bytes + offset;
        memcpy(to, chunk + (at - start), size);
      }
    }
  }
}

}  // namespace llmc
