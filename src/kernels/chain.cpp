#include "kernels/chain.h"

#include "math/bits.h"

namespace anygpu::kernels {
namespace {

bool reads(const Expression& expression, const View& view) {
  return std::ranges::any_of(expression.operands, [&](const Operand& operand) {
    return operand.kind == Operand::Kind::Element && same_places(operand.view, view);
  });
}

bool writes(const Link& link, const View& view) {
  return std::ranges::any_of(link.outputs, [&](const View& output) { return same_places(output, view); });
}

bool may_fault(const Expression& expression) {
  return std::ranges::any_of(expression.operands,
                             [](const Operand& operand) { return operand.kind == Operand::Kind::Fault; });
}

}  // namespace

bool same_places(const View& a, const View& b) {
  return a.storage == b.storage && a.offset == b.offset && size_of(a.dtype) == size_of(b.dtype) &&
         a.strides == b.strides;
}

Chain::Chain(std::span<const Link> links, const std::function<bool(const View&)>& is_needed,
             const Expression* last) {
  // From the end: a link runs if a later one that runs reads its result, or if that result is left in memory.
  std::vector<bool> runs(links.size(), false);
  SmallVector<const View*, 4> kept;
  for (size_t i = links.size(); i-- > 0;) {
    runs[i] = may_fault(links[i].expression);
    for (const View& output : links[i].outputs) {
      size_t later = i + 1;
      for (; later < links.size(); ++later) {
        runs[i] = runs[i] || (runs[later] && reads(links[later].expression, output));
        if (writes(links[later], output)) break;
      }
      if (later < links.size()) continue;
      const bool stays = is_needed(output);
      if (stays) kept.push_back(&output);
      runs[i] = runs[i] || stays || (last != nullptr && reads(*last, output));
    }
  }
  for (size_t i = 0; i < links.size(); ++i) {
    if (runs[i]) add_step(links[i].expression, links[i].outputs, links[i].is_handed_a_sum);
  }
  if (last != nullptr) add_step(*last, {}, true);
  for (const View* output : kept) {
    outputs_.push_back(*output);
    stored_.push_back(std::ranges::find(results_, output) - results_.begin());
  }
  signature_.add(stored_);
  expression_.function = Function(*this);
}

void Chain::add_step(const Expression& expression, const Views& outputs, bool is_handed) {
  Step step = {.function = &expression.function, .is_handed = is_handed};
  for (const Operand& operand : expression.operands) step.sources.push_back(source_of(operand));
  for (const View& output : outputs) {
    results_.push_back(&output);
    step.results.push_back(output.dtype);
  }
  expression.function.identify(signature_);
  signature_.add(step.sources, step.results, is_handed);
  steps_.push_back(step);
}

Chain::Source Chain::source_of(const Operand& operand) {
  Operands& operands = expression_.operands;
  if (operand.kind != Operand::Kind::Element) {
    operands.push_back(operand);
    return {false, static_cast<uint8_t>(operands.size() - 1)};
  }
  Source source = {true, 0, operand.view.dtype, operand.as};
  for (source.index = results_.size(); source.index-- > 0;) {
    if (same_places(*results_[source.index], operand.view)) return source;
  }
  source.is_result = false;
  const auto is_same = [&](const Operand& known) {
    return known.kind == operand.kind && known.as == source.stored && same_places(known.view, operand.view);
  };
  source.index = std::ranges::find_if(operands, is_same) - operands.begin();
  if (source.index == operands.size()) operands.push_back(Operand::element(operand.view));
  return source;
}

void Chain::skip_links() { signature_.add(skips_links_ = true); }

void Chain::identify(Signature& signature) const {
  const std::string_view own = signature_.bytes();
  signature.add(own.size());
  signature.add_bytes(own.data(), own.size());
}

Values Chain::call(const Arguments& arguments) const {
  std::vector<std::pair<DType, Value>> results;
  Values returned;
  for (const Step& step : std::span(steps_).last(skips_links_ ? 1 : steps_.size())) {
    Arguments taken = {.handed = step.is_handed ? arguments.handed : Values()};
    for (const Source& source : step.sources) {
      Arguments::Argument& argument = taken.operands.emplace_back();
      if (!source.is_result) argument = arguments.operands[source.index];
      if (skips_links_) continue;
      if (source.is_result)
        argument.value =
            decode(source.stored, encode(results[source.index].first, results[source.index].second));
      if (source.stored != source.as)
        argument.value = round_to(source.as, math::cast(argument.value, source.as));
    }
    returned = step.function->call(taken);
    for (size_t i = 0; i < step.results.size(); ++i)
      results.emplace_back(step.results[i], math::cast(returned.at(i), step.results[i]));
  }
  if (stored_.empty()) return returned;
  Values stored;
  for (const uint32_t index : stored_) stored.push_back(results[index].second);
  return stored;
}

}  // namespace anygpu::kernels
