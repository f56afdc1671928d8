#include "triton/kernel.h"

#include <mutex>

#include "kernels/operand.h"
#include "lang/opaque.h"
#include "lang/trace.h"
#include "triton/lowering.h"

namespace anygpu::triton {

struct Kernel {
  explicit Kernel(std::string_view text);

  Module module;
  Analysis analysis;
  Origins written;
  size_t pointers = 0, integers = 0, floats = 0;
  const Operation* largest = nullptr;  // the first operation that gives the largest tile
  std::vector<const Operation*> products;
  const Operation* first_loop = nullptr;
  // What operations may report. Unrolled copies share a message. The loop reports only on lavapipe.
  std::map<std::string, std::vector<const Operation*>> faults;
};

namespace {

constexpr uint32_t kWarpSize = 32, kVectorAlignment = 16;
// A tile gets more threads than it asks for rather than more elements in each. Lavapipe's time goes into
// compiling, which grows with those.
constexpr uint32_t kUsualElements = 64, kElementsOnLavapipe = 8, kMostElements = 512;
// Every subgroup has this many lanes, whatever size its driver chooses.
constexpr uint32_t kFewestLanes = 4;

Module covered(Module module) { return check_coverage(module), module; }

// Once a thread has used up its trips, each loop ends after its first.
Value has_lost_trips() {
  Variable trips(u32(0));
  loop(opaque(u32(2)), [&](Value) { trips = trips + 1; });
  return trips != 2;
}

Schedule choose_schedule(const Target& target, const Kernel& kernel, int64_t warps) {
  const Module& module = kernel.module;
  const uint32_t elements = kernel.largest != nullptr ? 1U << module.type_of(*kernel.largest).bits() : 1;
  const auto product = std::ranges::find_if(
      kernel.products, [&](const Operation* op) { return suits_matrices(target, module, *op); });
  const bool has_subgroups = target.has(kSubgroups),
             multiplies = has_subgroups && product != kernel.products.end();
  const uint64_t with_matrices = uint64_t{target.max_subgroups} * target.subgroup_size;

  uint64_t wanted =
      std::max<uint64_t>(std::clamp<int64_t>(warps, 1, target.max_threads) * kWarpSize,
                         elements / (target.is_lavapipe ? kElementsOnLavapipe : kUsualElements));
  wanted = std::max<uint64_t>({std::min<uint64_t>(wanted, elements), target.largest_subgroup, 1});
  if (multiplies) wanted = std::min(wanted, with_matrices);
  const uint32_t threads = std::bit_floor(std::min<uint64_t>(wanted, target.max_threads));
  if (elements / threads > kMostElements)
    throw TooLarge(module.describe(*kernel.largest) + " has a tile that does not fit: `" +
                   kernel.largest->name + "` gives " + std::to_string(elements) +
                   " elements, and this GPU holds " + std::to_string(threads * kMostElements));

  Schedule schedule = {.thread_bits = static_cast<uint32_t>(std::countr_zero(threads)), .lane_bits = 0};
  if (multiplies) {
    schedule.matrices = module.types[(*product)->operands[0]].dtype;
  } else if (has_subgroups && has_matrices(target, DType::F16) && threads <= with_matrices) {
    schedule.matrices = DType::F16;  // only so that shuffles reach a whole subgroup
  }
  if (schedule.matrices || (has_subgroups && threads >= target.largest_subgroup))
    schedule.lane_bits = std::countr_zero(
        schedule.matrices ? target.subgroup_size : std::min(kFewestLanes, target.largest_subgroup));
  return schedule;
}

// One pointer argument's storage, which its launch may read or write all of.
Window bind_window(kernels::Launch& launch, const Kernel& kernel, const Call& call, size_t which) {
  const auto& [allocation, begin, end, address] = call.pointers[which];
  const kernels::Bound bound =
      launch.bind({allocation, DType::U8, begin, {}, begin, end}, kernel.written[which]);
  Window window = {bound.buffer.binding,
                   bound.offset,
                   launch.param(end - begin),
                   {},
                   launch.specialize((begin | end) % kVectorAlignment == 0)};
  size_t first_alias = which;
  for (size_t other = 0; other < call.pointers.size(); ++other) {
    if (call.pointers[other].allocation != allocation) continue;
    window.aliases.set(other);
    first_alias = std::min(first_alias, other);
  }
  // Readers alone have no conflicts, so they need no kernel of their own.
  if (launch.specialize((window.aliases & kernel.written).any())) {
    launch.specialize(first_alias);
  } else {
    window.aliases.reset();
  }
  return window;
}

// Floats that are narrower than float32 arrive as that.
kernels::Param pass_scalar(kernels::Launch& launch, DType dtype, const int64_t*& integer,
                           const double*& number) {
  if (dtype == DType::F64) return launch.long_param(std::bit_cast<uint64_t>(*number++));
  if (is_floating(dtype)) return launch.param(std::bit_cast<uint32_t>(static_cast<float>(*number++)));
  return dtype == DType::I64 ? launch.long_param(*integer++)
                             : launch.param(static_cast<uint32_t>(*integer++));
}

Value read_scalar(DType dtype, kernels::Param first) {
  if (size_of(dtype) == 8) return from_memory(dtype, {first, parameter(first.slot + 1)});
  return is_floating(dtype) ? to_register(dtype, bitcast(first, Type::F32)) : from_memory(dtype, {first});
}

struct Registry {
  std::mutex mutex;
  std::unordered_map<std::string, int64_t> numbers;
  std::deque<Kernel> kernels;
};

// It is never destroyed, since a queue may outlive it.
Registry& registry() {
  static auto* const all = new Registry;
  return *all;
}

}  // namespace

Kernel::Kernel(std::string_view text)
    : module(covered(parse(text))), analysis(module), written(analysis.touched(module.body).written) {
  for (const Id argument : module.body.arguments) {
    const TileType& type = module.types[argument];
    ++(type.is_pointer ? pointers : is_floating(type.dtype) ? floats : integers);
  }
  walk(module.body, [&](const Operation& op) {
    if (!op.results.empty() &&
        (largest == nullptr || module.type_of(op).bits() > module.type_of(*largest).bits()))
      largest = &op;
    if (op.name == "tt.dot") products.push_back(&op);
    const auto may_report = [&](const std::string& what) {
      faults[module.describe(op) + what].push_back(&op);
    };
    if (const auto access = access_of(op); access && access->writes)
      may_report(" tried to write outside its tensor's storage");
    if (analysis.widens_pointer(op)) may_report(" cast a pointer, and then used a misaligned address");
    if (op.name == "tt.assert") may_report(" failed an assertion: " + op.quoted());
    if (first_loop != nullptr || (op.name != "scf.for" && op.name != "scf.while")) return;
    first_loop = &op;
    may_report(" has loops that lavapipe cut short, as it does after 65,535 trips in all");
  });
}

int64_t load(const std::string& text) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  if (const auto known = all.numbers.find(text); known != all.numbers.end()) return known->second;
  all.kernels.emplace_back(text);
  return all.numbers[text] = std::ssize(all.kernels) - 1;
}

const Kernel& loaded(int64_t number) {
  const std::lock_guard lock(registry().mutex);
  return registry().kernels.at(number);
}

bool writes_through(const Kernel& kernel, size_t pointer) { return kernel.written.test(pointer); }

void launch(kernels::Launcher& launcher, const Kernel& kernel, const Call& call) {
  const Module& module = kernel.module;
  const Target& gpu = launcher.target();
  if (call.pointers.size() != kernel.pointers || call.integers.size() != kernel.integers ||
      call.floats.size() != kernel.floats)
    throw std::runtime_error(module.describe({}) + " got other arguments than it was compiled for");
  if (gpu.is_web) throw Unsupported(module.describe({}) + " cannot be exported for the web");
  int64_t programs = 1;
  for (const int64_t size : call.grid) {
    if (size < 0 || size > INT32_MAX || programs * size > INT32_MAX)
      throw std::runtime_error(module.describe({}) + " needs a grid of 0 to 2^31 - 1 programs");
    programs *= size;
  }
  const Schedule schedule = choose_schedule(gpu, kernel, call.warps);

  kernels::Launch launch(launcher, module.name.c_str());
  Inputs inputs;
  std::vector<kernels::Param> arguments;
  const int64_t* integer = call.integers.data();
  const double* number = call.floats.data();
  int64_t bytes = 0;
  for (const Id argument : module.body.arguments) {
    if (const TileType& type = module.types[argument]; !type.is_pointer) {
      arguments.push_back(pass_scalar(launch, type.dtype, integer, number));
      continue;
    }
    const Pointer& pointer = call.pointers[inputs.windows.size()];
    inputs.windows.push_back(bind_window(launch, kernel, call, inputs.windows.size()));
    arguments.push_back(launch.param(pointer.address - pointer.begin));
    bytes += std::max<int64_t>(pointer.end - pointer.address, 0);
  }
  const kernels::Divisor columns = launch.divisor(call.grid[0]), rows = launch.divisor(call.grid[1]);
  const kernels::Param layers = launch.param(call.grid[2]);
  for (const auto& [message, operations] : kernel.faults) {
    if (operations[0] == kernel.first_loop && !gpu.is_lavapipe) continue;
    const kernels::Operand fault = launcher.fault(message, false);
    if (inputs.reports.codes.empty()) inputs.reports.status = launch.bind(fault.view, true);
    const kernels::Param code = launch.param(fault.words[0]);
    for (const Operation* op : operations) inputs.reports.codes[op] = code;
  }

  launch.run(programs, 1U << schedule.thread_bits, bytes, [&](Value group) {
    if (schedule.matrices) use_matrices(*schedule.matrices);
    program().has_subgroups |= schedule.lane_bits > 0;
    const auto [plane, x] = columns.divide(group);
    const auto [z, y] = rows.divide(plane);
    inputs.program_id = {x, y, z};
    inputs.programs = {columns.size, rows.size, layers};
    inputs.arguments.clear();
    for (size_t i = 0, window = 0; i < arguments.size(); ++i) {
      const TileType& type = module.types[module.body.arguments[i]];
      inputs.arguments.push_back(type.is_pointer ? pointer_into(window++, arguments[i])
                                                 : read_scalar(type.dtype, arguments[i]));
    }
    Lowering(module, kernel.analysis, schedule, inputs).run(module.body);
    if (inputs.reports.codes.contains(kernel.first_loop))
      inputs.reports.fail_if(*kernel.first_loop, has_lost_trips());
  });
}

}  // namespace anygpu::triton
