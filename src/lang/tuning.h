#pragma once

#include "standard.h"

// What suits a family of GPUs. vulkan/families.cpp has a row for each, and the defaults are WebGPU's.
namespace anygpu::lang {

// A group's share of a product, and the depth that it takes in a step.
struct ProductTile {
  uint32_t rows, columns, depth, threads;
  uint32_t speed;  // in multiply-adds for each core and clock, on a large GPU

  uint32_t sums_per_thread() const { return rows * columns / threads; }
  bool operator==(const ProductTile&) const = default;
};

inline constexpr std::array kRegisterTiles = {
    ProductTile{.rows = 128, .columns = 128, .depth = 16, .threads = 512, .speed = 88},
    ProductTile{.rows = 128, .columns = 128, .depth = 16, .threads = 256, .speed = 94},
    ProductTile{.rows = 64, .columns = 128, .depth = 8, .threads = 128, .speed = 82},
    ProductTile{.rows = 128, .columns = 64, .depth = 8, .threads = 128, .speed = 82},
    ProductTile{.rows = 128, .columns = 64, .depth = 16, .threads = 256, .speed = 82},
    ProductTile{.rows = 64, .columns = 64, .depth = 8, .threads = 128, .speed = 74},
    ProductTile{.rows = 64, .columns = 64, .depth = 16, .threads = 256, .speed = 68},
    ProductTile{.rows = 32, .columns = 32, .depth = 16, .threads = 64, .speed = 45},
};

// These get more threads where the registers are too few.
inline constexpr std::array kMatrixTiles = {
    ProductTile{.rows = 128, .columns = 128, .depth = 32, .threads = 128, .speed = 500},
    ProductTile{.rows = 64, .columns = 128, .depth = 32, .threads = 128, .speed = 400},
    ProductTile{.rows = 128, .columns = 64, .depth = 32, .threads = 128, .speed = 400},
    ProductTile{.rows = 64, .columns = 64, .depth = 32, .threads = 128, .speed = 320},
};

struct ProductTuning {
  std::span<const ProductTile> register_tiles = kRegisterTiles, matrix_tiles = kMatrixTiles;
  // The most float32 sums that a thread keeps in registers, without and with cooperative matrices. 0 turns
  // those off.
  uint32_t register_sums = 64, matrix_sums = 0;
  uint32_t most_threads = 256;  // of a tile
  uint32_t padding = 1;      // the entries after each run of a panel in shared memory, against bank conflicts
  bool keeps_pairs = false;  // whether register tiles widen 16-bit factors only when they use them
  // At most this many rows times a weight go by runs.
  uint32_t few_rows = 32, few_rows_beside_matrices = 8;
  uint32_t sums_of_runs = 32, threads_of_runs = 1024;  // of a thread, and of a core
  // The least product for which bfloat16 goes onto float16 matrices.
  int64_t fewest_lines_as_halves = 256, fewest_terms_as_halves = int64_t{1} << 30;
  // A packed weight with this many columns gives a GPU tiles enough, so its depth stays whole.
  int64_t unsplit_packed_columns = 8192;
  // The most places, rows and taps of a convolution that a thread's strip has.
  uint32_t strip_places = 8, strip_rows = 4, strip_taps = 11;

  // The rest estimate a schedule's time.
  double fixed_steps = 4;  // what starting a tile and writing it cost
  // A core's speed rises from a share of the whole, by one for this many threads.
  double share_of_one_thread = 0.4, threads_for_full_speed = 640;
  // The pass that adds up the splits of a depth.
  double clocks_of_a_pass = 8000, partial_sums_per_clock = 1.5;
  uint32_t shortest_split = 128, most_tiles_per_core = 8, strips_per_core = 1024;
};

// A group's block of attention's scores, without cooperative matrices.
struct AttentionTile {
  uint32_t rows, columns, threads;
  uint32_t threads_across;          // that share a row
  uint32_t speed;                   // the first of kAttentionTiles has 100
  uint32_t most_held = UINT32_MAX;  // the features of its results, beyond which it is slower than that
};

inline constexpr std::array kAttentionTiles = {
    AttentionTile{.rows = 64, .columns = 64, .threads = 128, .threads_across = 8, .speed = 100},
    AttentionTile{.rows = 64, .columns = 128, .threads = 256, .threads_across = 16, .speed = 94},
    AttentionTile{.rows = 64, .columns = 32, .threads = 128, .threads_across = 8, .speed = 86},
    AttentionTile{.rows = 64, .columns = 64, .threads = 256, .threads_across = 16, .speed = 84},
    AttentionTile{.rows = 32, .columns = 32, .threads = 128, .threads_across = 8, .speed = 76},
    AttentionTile{.rows = 32, .columns = 64, .threads = 256, .threads_across = 16, .speed = 66},
    AttentionTile{.rows = 8, .columns = 64, .threads = 128, .threads_across = 16, .speed = 25},
};

// With cooperative matrices, each subgroup has one row of them. It takes a block's `columns` matrices `step`
// at a time.
struct MatrixAttentionTile {
  uint32_t subgroups, columns, step;
  bool prefetches = false;
  // What it is meant for. Small heads gain most from many small groups on a core, and large ones from sharing
  // their loads.
  bool only_small_heads = false, only_few_queries = false;
};

inline constexpr std::array kMatrixAttentionTiles = {
    MatrixAttentionTile{
        .subgroups = 4, .columns = 4, .step = 4, .prefetches = true, .only_few_queries = true},
    MatrixAttentionTile{
        .subgroups = 4, .columns = 2, .step = 2, .prefetches = true, .only_small_heads = true},
    MatrixAttentionTile{.subgroups = 8, .columns = 4, .step = 4, .prefetches = true},
    MatrixAttentionTile{.subgroups = 8, .columns = 4, .step = 2, .prefetches = true},
    MatrixAttentionTile{.subgroups = 8, .columns = 2, .step = 2, .prefetches = true},
    MatrixAttentionTile{.subgroups = 8, .columns = 2, .step = 2},
    MatrixAttentionTile{.subgroups = 8, .columns = 2, .step = 1},
    MatrixAttentionTile{.subgroups = 4, .columns = 2, .step = 2},
};

struct AttentionTuning {
  std::span<const AttentionTile> register_tiles = kAttentionTiles;
  std::span<const MatrixAttentionTile> matrix_tiles = kMatrixAttentionTiles;
  // The words that a thread may spend on scores and results, and with cooperative matrices on all matrices.
  // 0 turns those off.
  uint32_t register_sums = 96, matrix_registers = 0;
  uint32_t most_shared_bytes = 32768;   // of a register tile, so that a core has room for several groups
  uint32_t registers_of_gradients = 0;  // what their passes need more of the latter
  uint32_t small_head = 64;
  // A pass costs one for each launch, and more if the head goes through shared memory in slices.
  double cost_of_slices = 1.5, speed_of_matrices = 8;
  double threads_for_full_speed = 256;  // of a core
  // Few queries fill the GPU by splitting their keys. With matrices, a split is at least twice as long.
  uint32_t groups_per_core = 3, fewest_splits = 3, most_splits = 64, shortest_split = 64;
  uint32_t most_bytes_of_splits = 6 << 20;
};

struct Tuning {
  const char* family = "WebGPU";
  ProductTuning products;
  AttentionTuning attention;
  // A map with at most so many places for each core takes a thread for each, since it only waits for the
  // slowest of those.
  uint32_t scalar_places_per_core = 256;
  // Whether there are registers to spare for loading ahead, and for loops that are written out.
  bool has_spare_registers = true;
  // Whether SPIRV-Cross turns the kernels into Metal.
  bool through_metal = false;
};

}  // namespace anygpu::lang
