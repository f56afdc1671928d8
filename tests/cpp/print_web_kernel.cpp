// Prints a kernel for test_webgpu.py, on a 7 x 11 float16 matrix x: first a line with the number of groups
// and the parameters, then the WGSL.
#include <iostream>

#include "kernels/map.h"
#include "lang/printers.h"
#include "math/exponential.h"
#include "recorder.h"

int main() {
  using namespace anygpu;
  using kernels::Operand;
  Recorder recorder;
  const kernels::Storage storage = {&recorder};
  // x[1::2, 1::3].pow_(x[0, :4])
  const kernels::View base = {&storage, lang::DType::F16, 12, {22, 3}, 12, 66};
  const kernels::View exponent = {&storage, lang::DType::F16, 0, {0, 1}, 0, 4};
  kernels::map(recorder, {3, 4}, {base}, {math::pow, {Operand::element(base), Operand::element(exponent)}});

  const Recorder::Record& record = recorder.records.at(0);
  std::cout << record.groups;
  for (const uint32_t word : record.parameters) std::cout << ' ' << word;
  std::cout << '\n' << lang::print_wgsl(record.program);
}
