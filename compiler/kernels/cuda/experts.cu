// A mixture of experts.
#include "backend.h"

namespace llmc {

void experts(const Experts&, Scratch) { throw std::runtime_error("this back end has no kernel for experts"); }

}  // namespace llmc
