// The arguments of the passes into and out of a stack. Each kernel of this folder begins with this file.
#pragma once
#include "optim/stack.cuh"

namespace trimat::optim {

struct Momentum {
  void* stack;
  double* squares;
  void* grads[kMostTensors];
  void* averages[kMostTensors];
  double grad_weight;     // in the new average
  double average_weight;  // in the direction
  Steps grad_steps, average_steps;
  StackShape shape;
};

// For squares.cu, normalize.cu and scale.cu. What a pass does not use is null.
struct OneTensor {
  void *stack, *source;
  double* squares;
  const float* factors;
  Steps steps;
  StackShape shape;
};

struct Norm {
  const double* squares;
  float *factors, *gains;
  double scale, eps, linear_norm;
  uint32 chunks;
};

struct Update {
  void* stack;
  const float* gains;        // of each stacked matrix
  const double* lr_on_card;  // if not null, it counts in place of lr
  void* params[kMostTensors];
  double lr, decay, lr_factor;
  Steps steps;
  StackShape shape;
};

}  // namespace trimat::optim

using namespace trimat;
using namespace trimat::optim;
