#pragma once

#include "triton/memory.h"
#include "triton/tiles.h"

// Turns a kernel's IR into the kernel language. One group of threads runs each of Triton's programs.
namespace anygpu::triton {

// The choices that a kernel is traced with.
struct Schedule {
  uint32_t thread_bits, lane_bits;
  std::optional<DType> matrices;  // the dtype of its cooperative matrices. They also fix the subgroups' size.
};

// What a launch gives its programs.
struct Inputs {
  Values arguments;
  std::array<Value, 3> program_id, programs;
  std::vector<Window> windows;
  Reports reports;
};

// The state of one trace.
struct Lowering {
  Lowering(const Module& module, const Analysis& analysis, const Schedule& schedule, const Inputs& inputs);

  void run(const Region& region);
  // Runs a region whose arguments are scalars.
  Values call(const Region& region, const Values& arguments);

  const TileType& type(Id value) const { return module.types[value]; }
  Values values(Id value, const Layout& layout) { return tiles.values(tile_of[value], layout); }
  Value scalar(Id value) { return tiles.scalar(tile_of[value]); }
  // Tiles of one size get the same layout, whatever their dtypes, so that they meet without trading.
  Layout usual_layout(const TileType& type, std::optional<size_t> axis = std::nullopt) const;
  // The layout in which these values are held, or else the usual one.
  Layout layout_of(const Ids& values) const;

  const Module& module;
  const Analysis& analysis;
  const Schedule& schedule;
  const Inputs& inputs;
  Threads threads;
  Tiles tiles;
  Memory memory;
  std::vector<Tile> tile_of;                 // by Id
  std::map<uint32_t, uint32_t> vector_bits;  // of the widest access, by a tile's bits
  std::map<Id, Layout> loop_layouts;         // of loops' variables
};

// Throws Unsupported for the first operation that has no lowering.
void check_coverage(const Module& module);

// In control_flow.cpp.
void lower_if(Lowering& lowering, const Operation& op);
void lower_loop(Lowering& lowering, const Operation& op);
// In accesses.cpp.
void lower_load(Lowering& lowering, const Operation& op);
void lower_store(Lowering& lowering, const Operation& op);
void lower_atomic(Lowering& lowering, const Operation& op);
// In folds.cpp.
void lower_reduce(Lowering& lowering, const Operation& op);
void lower_scan(Lowering& lowering, const Operation& op);
void lower_gather(Lowering& lowering, const Operation& op);
void lower_histogram(Lowering& lowering, const Operation& op);

// In dot.cpp.
void lower_dot(Lowering& lowering, const Operation& op);
// Whether the target's cooperative matrices could compute this operation.
bool suits_matrices(const Target& target, const Module& module, const Operation& op);
// The zeros that such a product starts from, or nothing if this kernel computes it in registers.
std::optional<Share> zero_matrices(const Lowering& lowering, const Operation& op);
Tile matrix_tile(Lowering& lowering, const TileType& type, const Share& matrices);

}  // namespace anygpu::triton
