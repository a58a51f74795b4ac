#pragma once

#include "backend.h"

namespace llmc {

// A host without cuBLAS is no error: our own GEMM then takes every size.
void open_cublas();
bool has_cublas();

// out[tokens, rows] = x[tokens, columns] * weights[rows, columns]^T, summed in float32. The inputs are Stored.
void cublas_gemm(const void* x, const void* weights, int tokens, int rows, int columns, void* out, bool float_out,
                 Scratch scratch);

}  // namespace llmc
