#pragma once

#include "kernels/contract/contract.h"

// The kernel of each kind of schedule.
namespace anygpu::kernels {

// The order in which a contraction's axes become a matrix product's four, fastest first.
struct MatrixAxes {
  explicit MatrixAxes(const Contraction& contraction);

  AxisList batch, rows, columns, depth;
  int64_t batch_count, row_count, column_count, depth_count;
};

// The same sums, with the factors, and so the rows and the columns, swapped.
Contraction transposed(Contraction contraction);

// The best of the tiles without matrices.
ByTiles choose_register_tiles(const Target& target, const Contraction& contraction);

// Whether ByReduction is the only candidate.
bool is_reduction(const Contraction& contraction);

void run_schedule(Launcher& launcher, const Contraction& contraction, const ByReduction& schedule);
void run_schedule(Launcher& launcher, const Contraction& contraction, const ByRuns& schedule);
void run_schedule(Launcher& launcher, const Contraction& contraction, const ByTiles& schedule);
void run_schedule(Launcher& launcher, const Contraction& contraction, const ByStrips& schedule);

// The longest run that the layouts of both factors allow. The right one is the weight.
uint32_t longest_run(const Contraction& contraction);
// The shape that strips leave to threads and loops.
Dims shape_in_strips(const Contraction& contraction, const ByStrips& schedule);

uint32_t shared_bytes_of_register_tile(const ByTiles& schedule, Type type);
uint32_t shared_bytes_of_matrix_tile(const Target& target, const ByTiles& schedule);

// The neighbours in memory that a thread of a tile moves at once.
constexpr uint32_t kRegisterTileWidth = 4, kMatrixTileWidth = 8;
constexpr uint32_t kThreadsOfRuns = 128;

}  // namespace anygpu::kernels
