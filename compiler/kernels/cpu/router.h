// Which experts a token takes.
#pragma once

#include "backend.h"

namespace llmc {

struct Route {
  int expert;
  float weight;
  int pair;  // its place among all routes, once experts() has sorted them by expert
};

void route_token(const Router& router, int token, Route* routes);  // writes top_k of them

// What the shared expert's result is multiplied by.
float shared_weight(const Router& router, int token);

}  // namespace llmc
