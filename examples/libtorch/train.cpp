// Trains a small network on anygpu, with libtorch and no Python.
#include <anygpu.h>
#include <torch/torch.h>

#include <iostream>

int main() try {
  const torch::Device device = anygpu::device();
  torch::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(4, 16), torch::nn::Tanh(), torch::nn::Linear(16, 1));
  model->to(device);
  torch::optim::Adam optimizer(model->parameters(), torch::optim::AdamOptions(0.03));
  const torch::Tensor x = torch::randn({64, 4}).to(device), y = x.sum(1, true).sin();
  torch::Tensor loss;
  for (int step = 0; step < 200; ++step) {
    optimizer.zero_grad();
    loss = torch::mse_loss(model->forward(x), y);
    loss.backward();
    optimizer.step();
  }
  std::cout << "loss " << loss.item<float>() << " on " << loss.device() << '\n';
  return loss.item<float>() < 0.05F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
