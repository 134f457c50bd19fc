// Everything in a training loop except the data: loss, gradients, optimizer and checkpoints.
#pragma once

#include "ortt/session.h"

namespace ORTT_NAMESPACE {

// Each is a mean over the batch. All but the first add an input: "labels" for the two
// cross-entropies, and "target" for the others.
enum class Loss {
  kOutput,        // The model's output is the loss, and has one element.
  kCrossEntropy,  // Over the last axis. The label -100 is ignored.
  kMse,
  kL1,
  kBceWithLogits,
  // The cross-entropy of each token's scores with the next token, where "attention_mask" hides
  // neither. "labels" are not shifted, and by default are the model's own tokens.
  kNextToken,
};

// How a new head gets one row from the tokens of an example.
enum class Pooling {
  kMean,   // Over the tokens that "attention_mask" keeps.
  kFirst,  // The first token, which many encoders keep for this.
  kLast,   // The last token that the mask keeps, which in a decoder has seen all others.
  kNone,   // It scores each token.
};

// What an exported model does with low-rank adapters.
enum class Adapters {
  kMerged,  // They are added to float weights. They stay beside quantised or shared ones.
  kBeside,
};

// How a float32 model multiplies. Its weights, their gradients and the optimizer's state stay
// float32, and so do checkpoints and exports.
enum class Precision {
  kFloat32,
  kTf32,  // CUDA may round the operands of products to TF32. Other providers do not change.
  // In training, products, convolutions and attention round their operands and their results, as
  // under torch.autocast. Evaluate and Predict do not.
  kBFloat16,
};

// Both follow PyTorch's formulas.
struct AdamW {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
};

struct Sgd {
  double momentum = 0;
  double weight_decay = 0;
};

enum class Decay { kNone, kLinear, kCosine };

// The rate rises from 0 over the warm-up. A decay then brings it back to 0 at `total_steps`.
struct Schedule {
  double learning_rate = 1e-3;
  int64_t warmup_steps = 0;
  Decay decay = Decay::kNone;
  int64_t total_steps = 0;
};

struct TrainerOptions {
  // A Model that serves as the loss has one output, of one element. An input of it that has the
  // name of an output or an input of the trained model reads that value. If no input has an
  // output's name, the first reads `output`. The other inputs come from each batch. Its own weights
  // are named "loss/NAME", and are trained only by names or patterns that begin with "loss/".
  std::variant<Loss, Model> loss = Loss::kOutput;
  std::string output;  // What the loss reads. By default, the first output.
  std::variant<AdamW, Sgd> optimizer;
  Schedule schedule;
  int accumulation = 1;          // An update takes the mean gradient of this many batches.
  double max_gradient_norm = 0;  // Over all gradients together. 0 does not clip.
  SessionOptions session;

  // Replaces the last linear layer before `output`, or else adds one, with this many outputs. Its
  // scores become the only output. The default loss is then cross-entropy.
  int64_t head = 0;
  Pooling pooling = Pooling::kMean;
  // Adds adapters of this rank to linear layers. Only they and the head are then trained, with any
  // weights that `session.trainable` names.
  int64_t lora = 0;
  // Shell patterns, or parts of names such as "q_proj". By default, all layers but the last.
  std::vector<std::string> lora_targets;

  Precision precision = Precision::kFloat32;
};

struct Evaluation {
  double loss = 0;
  TensorMap outputs;
};

// For one thread at a time. A call that throws leaves the trainer as it was.
class ORTT_EXPORT Trainer {
 public:
  using Notes = std::map<std::string, std::string>;

  explicit Trainer(const Model& model, const TrainerOptions& options = {});
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  ~Trainer();

  // What a batch holds: the model's inputs, and then the loss's.
  std::vector<TensorInfo> inputs() const;
  const std::vector<std::string>& trainable() const;

  // What will not train as might be expected: where a gradient stops, what was guessed about
  // the model's tensors, and the weights of a loss model that are left as they are. A program
  // should show these sentences to its user.
  const std::vector<std::string>& warnings() const;

  // Returns the batch's loss, and updates the weights on every `accumulation`-th call. Throws if
  // the loss is not finite.
  double Step(const TensorMap& batch);

  // The gradients that Step would use for this batch, before clipping, in the weights' own types.
  // It changes nothing.
  TensorMap Gradients(const TensorMap& batch) const;

  // These run without dropout, and with running batch-norm statistics.
  Evaluation Evaluate(const TensorMap& batch) const;
  TensorMap Predict(const TensorMap& inputs) const;

  // How many updates have been made, and the rate of the next.
  int64_t step() const;
  double learning_rate() const;
  void SetSchedule(const Schedule& schedule);

  // As on Session.
  TensorMap Weights() const;
  void SetWeights(const TensorMap& weights);

  // Save and the exports throw if a weight is not finite, and leave the old file.
  //
  // A checkpoint restores the weights, the optimizer's state, the step, the schedule and the random
  // state, into a trainer whose other options are the same, apart from its precision. `notes` come
  // back from Load. With adapters, or over 1 MB of frozen weights, it leaves those out and needs
  // the same model again.
  void Save(const std::filesystem::path& path, const Notes& notes = {}) const;
  // A checkpoint of release 0.1.0 may change what is trained. Ask for `trainable` again afterwards.
  Notes Load(const std::filesystem::path& path);
  // The same, with the file's contents in memory.
  std::string SaveToBytes(const Notes& notes = {}) const;
  Notes LoadFromBytes(std::string_view bytes);

  // A safetensors file. For a model from ORTModule.export, it is the module's whole state_dict.
  // With adapters, it has only what was trained.
  void ExportWeights(const std::filesystem::path& path) const;

  // The model with the present weights, for inference in any ONNX runtime.
  void ExportModel(const std::filesystem::path& path) const;
  void ExportModel(const std::filesystem::path& path, Adapters adapters) const;

 private:
  friend Access;
  struct Inner;

  std::unique_ptr<Inner> inner_;
};

}  // namespace ORTT_NAMESPACE
