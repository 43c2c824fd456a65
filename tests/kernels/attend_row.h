/* The attention of one query, for the test plugins whose faults lie elsewhere. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>

static void attend(const float* q, const float* k, const float* v, float* out, int64_t keys, int64_t dim) {
  double peak = -INFINITY, sum = 0, *weighted = calloc(dim, sizeof(double));
  for (int64_t j = 0; j < keys; ++j) {
    double score = 0;
    for (int64_t c = 0; c < dim; ++c) score += (double)q[c] * k[j * dim + c] / sqrt((double)dim);
    const double next = fmax(peak, score), keep = exp(peak - next), weight = exp(score - next);
    for (int64_t c = 0; c < dim; ++c) weighted[c] = weighted[c] * keep + weight * v[j * dim + c];
    sum = sum * keep + weight;
    peak = next;
  }
  for (int64_t c = 0; c < dim; ++c) out[c] = (float)(weighted[c] / sum);
  free(weighted);
}
