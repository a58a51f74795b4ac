// NVIDIA's libraries are opened at run time, so that building needs neither their headers nor their binaries.
#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <stdexcept>
#include <string>

namespace llmc {

// The first that is loaded already, as one from a Python wheel is; else the first that the system has; else null.
inline void* open_library(std::initializer_list<const char*> names) {
  for (int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, flags)) return library;
    }
  }
  return nullptr;
}

// Why open_library() has just failed, and the remedy.
inline std::string why_not_opened(const char* package) {
  const char* cause = dlerror();
  return std::string(cause ? cause : "it was not found") + ". `pip install " + package + "` adds it.";
}

// Calls a C function by name. Each argument must have the very type of its parameter; enumerations are int.
template <class Result = int, class... Arguments>
Result call(void* library, const char* name, Arguments... arguments) {
  void* function = dlsym(library, name);
  if (!function) throw std::runtime_error(std::string(name) + " is missing: NVIDIA's library is too old");
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

}  // namespace llmc
