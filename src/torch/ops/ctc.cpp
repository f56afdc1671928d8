#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include "math/exponential.h"
#include "torch/registry.h"

// Connectionist temporal classification. A path's states are the target's labels with a blank before, between
// and after them. The recursion takes one launch for each time step.
namespace anygpu::backend {
namespace {

// The log-probability of reaching a state at this step, or with direction -1, of going on from it to the end.
Value advance(const Argument& before, Value slot, Value state, Value time, Value times, Value states,
              Value emitted, Value may_skip, Value direction) {
  const Value never = -math::infinity_like(emitted), forward = direction == 1;
  const Value passed = select(forward, state, states - 1 - state);  // states that lie behind this one
  const auto from = [&](int back, Value allowed) {
    return choose(
        allowed && passed >= back, [&] { return before.table.load(slot - direction * back); },
        [&] { return never; });
  };
  const auto continued = [&] {
    const Value always = constant(Type::Bool, 1);
    return math::logaddexp(math::logaddexp(from(0, always), from(1, always)), from(2, may_skip));
  };
  const auto inside = [&] {
    const Value starts = time == select(forward, u32(0), times - 1);
    return emitted + choose(starts, [&] { return select(passed < 2, 0, never); }, continued);
  };
  return choose(time < times && state < states, inside, [&] { return never; });
}

class Paths {
 public:
  Paths(const Tensor& scores, const Tensor& targets, IntArrayRef input_lengths, IntArrayRef target_lengths,
        int64_t blank) {
    expect(scores.dim() == 3 && scores.numel() > 0 &&
           (scores.scalar_type() == at::kFloat || scores.scalar_type() == at::kDouble));
    const int64_t batch = scores.size(1);
    expect(is_index(targets) && blank >= 0 && blank < scores.size(2) && std::ssize(input_lengths) == batch &&
           std::ssize(target_lengths) == batch && std::ranges::min(input_lengths) >= 0 &&
           std::ranges::min(target_lengths) >= 0 && std::ranges::max(input_lengths) <= scores.size(0));
    const int64_t longest = std::ranges::max(target_lengths);
    expect(targets.dim() == 1 ? targets.size(0) == c10::sum_integers(target_lengths)
                              : targets.dim() == 2 && targets.size(0) == batch && targets.size(1) >= longest);
    const at::TensorOptions whole = scores.options().dtype(at::kLong);
    const Tensor lengths = at::tensor(target_lengths, whole).unsqueeze(1), steps = at::arange(longest, whole);
    times = at::tensor(input_lengths, whole).unsqueeze(1);
    states = lengths.mul(2).add_(1);
    const Tensor padded =
        targets.dim() == 2
            ? targets.slice(1, 0, longest)
            : targets.take(lengths.cumsum(0).sub_(lengths).add(steps).clamp_max_(targets.size(0) - 1));
    labels = at::full({batch, 2 * longest + 1}, blank, whole);
    labels.slice(1, 1, {}, 2).copy_(padded).masked_fill_(steps.ge(lengths), blank);
    emitted = scores.gather(2, labels.expand({scores.size(0), -1, -1}));
  }

  // Over (time, batch, state).
  Tensor sweep(int direction) const {
    Tensor sums = empty(emitted.sizes(), emitted.options());
    const Tensor may_skip = labels.ne(labels.roll(2 * int64_t{direction}, 1));
    const int64_t count = sums.size(0);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t time = direction > 0 ? i : count - 1 - i;
      map_into(
          sums[time], advance,
          {table(sums[i == 0 ? time : time - direction]), flat_position(labels.sizes()), coordinate(2, 1),
           Operand::word(time), element(times, 2, at::kUInt32), element(states, 2, at::kUInt32),
           element(emitted[time]), element(may_skip), Operand::word(direction)});
    }
    return sums;
  }

  Tensor times, states;  // a column each
  Tensor labels, emitted;
};

std::tuple<Tensor, Tensor> ctc_loss(const Tensor& scores, const Tensor& targets, IntArrayRef input_lengths,
                                    IntArrayRef target_lengths, int64_t blank, bool) {
  const Paths paths(scores, targets, input_lengths, target_lengths, blank);
  const Tensor alpha = paths.sweep(1), state = at::arange(alpha.size(2), paths.states.options());
  const Tensor last = alpha.gather(0, paths.times.sub(1).clamp_min_(0).expand({1, -1, alpha.size(2)}))[0];
  const Tensor loss = last.masked_fill_(state.lt(paths.states.sub(2)), -INFINITY).logsumexp(1).neg_();
  return {loss.masked_fill_(paths.times.eq(0).logical_and_(paths.states.eq(1)).squeeze(1), 0),
          alpha.transpose(0, 1)};
}

Tensor ctc_loss_backward(const Tensor& grad, const Tensor& scores, const Tensor& targets,
                         IntArrayRef input_lengths, IntArrayRef target_lengths, const Tensor& loss,
                         const Tensor& alpha, int64_t blank, bool zero_infinity) {
  const Paths paths(scores, targets, input_lengths, target_lengths, blank);
  const Tensor through = paths.sweep(-1).add_(alpha.transpose(0, 1));
  const Tensor shares =
      through.add(loss.unsqueeze(1)).sub_(paths.emitted).exp_().masked_fill_(through.isneginf(), 0);
  const Tensor expected = at::zeros_like(scores).scatter_add_(2, paths.labels.expand(shares.sizes()), shares);
  const Tensor impossible = loss.isinf().unsqueeze(1);
  Tensor result =
      scores.exp().sub_(expected).mul_(grad.unsqueeze(1)).masked_fill_(impossible, zero_infinity ? 0 : NAN);
  return result.masked_fill_(
      at::arange(scores.size(0), paths.times.options()).view({-1, 1, 1}).ge(paths.times), 0);
}

std::vector<int64_t> listed(const Tensor& lengths) {
  expect(at::isIntegralType(lengths.scalar_type(), false));
  const Tensor host = lengths.to(at::kCPU, at::kLong).contiguous();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  implement("_ctc_loss", ctc_loss);
  implement("_ctc_loss_backward", ctc_loss_backward);
  implement("_ctc_loss.Tensor",
            [](T scores, T targets, T inputs, T outputs, int64_t blank, bool zero_infinity) {
              return ctc_loss(scores, targets, listed(inputs), listed(outputs), blank, zero_infinity);
            });
  implement("_ctc_loss_backward.Tensor", [](T grad, T scores, T targets, T inputs, T outputs, T loss, T alpha,
                                            int64_t blank, bool zero_infinity) {
    return ctc_loss_backward(grad, scores, targets, listed(inputs), listed(outputs), loss, alpha, blank,
                             zero_infinity);
  });
}

}  // namespace anygpu::backend
