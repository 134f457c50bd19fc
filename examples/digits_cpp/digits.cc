// Trains an ONNX classifier on handwritten digits, and writes the trained model.
//
//   digits MODEL.onnx DIGITS.csv TRAINED.onnx
//
// prepare.py writes the first two. Each line of the CSV has 64 pixels, and then the digit.
#include <ortt/ortt.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>

namespace {

constexpr int64_t kPixels = 64;
constexpr int64_t kClasses = 10;
constexpr size_t kBatch = 32;
constexpr int64_t kEpochs = 30;

struct Digit {
  std::vector<float> pixels;
  int64_t label = 0;
};

std::vector<Digit> ReadDigits(const char* path) {
  std::ifstream file(path);
  std::vector<Digit> digits;
  for (std::string line; std::getline(file, line);) {
    std::istringstream cells(line);
    Digit digit{std::vector<float>(kPixels)};
    char comma = 0;
    for (float& pixel : digit.pixels) cells >> pixel >> comma;
    if (cells >> digit.label) digits.push_back(digit);
  }
  if (digits.size() < 5 * kBatch)
    throw std::runtime_error(std::string("too few digits in ") + path);
  return digits;
}

ortt::TensorMap Batch(std::span<const Digit> digits) {
  std::vector<float> pixels;
  std::vector<int64_t> labels;
  for (const Digit& digit : digits) {
    pixels.insert(pixels.end(), digit.pixels.begin(), digit.pixels.end());
    labels.push_back(digit.label);
  }
  const int64_t rows = std::ssize(digits);
  return {{"pixels", {{rows, kPixels}, pixels}}, {"labels", {{rows}, labels}}};
}

double Accuracy(const ortt::Trainer& trainer, std::span<const Digit> digits) {
  const ortt::Tensor logits = trainer.Evaluate(Batch(digits)).outputs.at("logits");
  const float* row = logits.values<float>().data();
  int right = 0;
  for (const Digit& digit : digits) {
    right += std::max_element(row, row + kClasses) - row == digit.label ? 1 : 0;
    row += kClasses;
  }
  return 100.0 * right / static_cast<double>(digits.size());
}

void Train(const char* model, const char* data, const char* result) {
  std::vector<Digit> digits = ReadDigits(data);
  std::mt19937 random(0);
  std::shuffle(digits.begin(), digits.end(), random);
  const std::span held_out = std::span(digits).first(digits.size() / 5);
  const std::span training = std::span(digits).subspan(held_out.size());

  ortt::TrainerOptions options;
  options.loss = ortt::Loss::kCrossEntropy;
  options.schedule = {.learning_rate = 0.01,
                      .decay = ortt::Decay::kCosine,
                      .total_steps = kEpochs * static_cast<int64_t>(training.size() / kBatch)};
  ortt::Trainer trainer(ortt::Model::Load(model), options);

  for (int64_t epoch = 0; epoch < kEpochs; ++epoch) {
    std::shuffle(training.begin(), training.end(), random);
    for (size_t first = 0; first + kBatch <= training.size(); first += kBatch) {
      trainer.Step(Batch(training.subspan(first, kBatch)));
    }
  }
  std::cout << "held-out accuracy: " << Accuracy(trainer, held_out) << "%\n";
  trainer.ExportModel(result);
}

}  // namespace

int main(int count, char** arguments) {
  try {
    if (count != 4) throw std::runtime_error("usage: digits MODEL.onnx DIGITS.csv TRAINED.onnx");
    Train(arguments[1], arguments[2], arguments[3]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
