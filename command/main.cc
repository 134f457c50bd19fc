// The arguments of the `ortt` command.
#include <cstdio>
#include <sstream>

#include "api/access.h"
#include "api/differentiate.h"
#include "command/arguments.h"
#include "command/results.h"
#include "command/terminal.h"
#include "core/tensor/allocator.h"

namespace ortt::command {
namespace {

// The options in this group are kept in the checkpoint, and a resumed run need not repeat them.
constexpr const char* kRecipe = "Recipe (remembered by --resume)";

void AddLoss(CLI::App& app, Subject& subject) {
  app.add_option("--loss", subject.loss,
                 "cross-entropy, mse, l1, bce-with-logits, next-token, output (the model's own), "
                 "or an .onnx graph.");
  app.add_option("--loss-input", subject.options.output,
                 "The output that the loss reads. Default: the first.");
}

void AddAdaptation(CLI::App& app, Subject& subject) {
  v1::TrainerOptions& options = subject.options;
  const auto set_head = [&](const std::string& text) {
    subject.head_fits_labels = text.empty() || text == "auto";
    if (!subject.head_fits_labels &&
        (!CLI::detail::lexical_cast(text, options.head) || options.head <= 0))
      throw CLI::ValidationError("--head", Format("'{}' is not a number of outputs", text));
  };
  app.add_option_function<std::string>(
         "--head", set_head,
         "Replace the last layer, or add one, with N outputs. Default: as the labels need. The "
         "default loss is then cross-entropy.")
      ->expected(0, 1)
      ->trigger_on_parse()
      ->default_str("auto")
      ->option_text("[N]");
  AddChoice(app, "--pooling", options.pooling,
            {{"mean", v1::Pooling::kMean},
             {"first", v1::Pooling::kFirst},
             {"last", v1::Pooling::kLast},
             {"none", v1::Pooling::kNone}},
            "How the head gets one row from a text's tokens. Default: mean, or none if each token "
            "has a label.");
  AddCount(app, "--lora", options.lora,
           "Add adapters of this rank. Only they, the head and what --train names are trained.")
      ->option_text("RANK");
  AddList(app, "--lora-targets", "PATTERN", options.lora_targets,
          "The layers to adapt, such as q_proj. Default: all but the last.")
      ->delimiter(',');
}

void AddChoiceOfWeights(CLI::App& app, v1::SessionOptions& options) {
  AddList(app, "--train", "PATTERN", options.trainable,
          "A weight to train, or a pattern such as 'fc.*'. Default: all.");
  AddList(app, "--freeze", "PATTERN", options.frozen, "A weight or a pattern to leave as it is.");
  AddChoice(app, "--batch-norm", options.batch_norm,
            {{"frozen", v1::BatchNorm::kFrozen}, {"live", v1::BatchNorm::kLive}},
            "Use the running statistics, or each batch's. Default: as exported.");
}

void AddProviders(CLI::App& app, v1::SessionOptions& options) {
  AddList(app, "--provider", "NAME", options.providers,
          "cuda, opencl or cpu, which takes whatever is left. Default: cpu.");
}

void AddFiles(CLI::App& app, Subject& subject, DataOptions& data) {
  app.add_option("model", subject.model, "An .onnx file.")->required();
  app.add_option("data", data.sources,
                 ".npy, .npz, .safetensors or .csv files. INPUT=FILE names the input.")
      ->required();
  AddFile(app, "--weights", subject.weights,
          "A .safetensors file or a checkpoint, for the model's weights.");
  app.add_option("--threads", subject.options.session.threads, "Default: all cores.");
  AddProviders(app, subject.options.session);
}

void AddCsv(CLI::App& app, DataOptions& data) {
  AddList(app, "--target", "COLUMN", data.targets,
          "A CSV column that holds the target, by name or number.");
  AddList(app, "--ignore", "COLUMN", data.ignored, "A CSV column to leave out.");
  AddChoice(app, "--decimal", data.csv.decimal_mark, {{"point", '.'}, {"comma", ','}},
            "The CSV's decimal mark.");
  app.add_option("--header", data.csv.header_line, "The line of the CSV's header, or 0 for none.");
  app.add_option("--encoding", data.csv.encoding,
                 "The CSV's encoding, such as cp1252. Default: UTF-8, or marked UTF-16.");
  app.add_flag("--ignore-names", data.ignores_names,
               "Disregard the columns and classes that the model was trained on.");
}

void AddStyle(CLI::App& app, const std::string& flag, Style& style, Style chosen,
              const std::string& help) {
  CLI::Option* json = app.add_flag_callback(
      "--json", [&style] { style = Style::kJson; }, "Print JSON.");
  app.add_flag_callback(
         flag, [&style, chosen] { style = chosen; }, help)
      ->excludes(json);
}

std::string Examples(const Names& lines) {
  return "EXAMPLES:\n  ortt " + Joined(lines, "\n  ortt ");
}

class Parser {
 public:
  Parser() {
    app_.require_subcommand(1);
    app_.formatter(std::make_shared<PlainHelp>());
    app_.footer(Examples({"inspect model.onnx",
                          "prepare reviews.csv --tokenizer tokenizer.json -o reviews.safetensors",
                          "train model.onnx reviews.safetensors --head -o classifier.onnx",
                          "train --help"}));
    app_.set_version_flag("--version", ORTT_VERSION);
    app_.failure_message([](const CLI::App*, const CLI::Error& error) {
      return Format("ortt: {}\nRun with --help for more.\n", error.what());
    });
    app_.add_subcommand("prepare", "Turns texts or pictures into arrays.")
        ->prefix_command()
        ->set_help_flag();
    DeclareTrain(*app_.add_subcommand("train", "Trains a model on data files."));
    DeclareRun(*app_.add_subcommand("run", "Evaluates a model on data files."));
    DeclareGrad(*app_.add_subcommand("grad", "Writes a model with its backward pass appended."));
    DeclareInspect(*app_.add_subcommand("inspect", "Shows how a model would train."));
    DeclareSchema(*app_.add_subcommand("schema", "Lists, searches and shows operators."));
  }

  int Run(const Names& arguments, bool has_recipe = false) {
    try {
      app_.parse(Names(arguments.rbegin(), arguments.rend()));
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    }
    ORTT_CHECK(
        !app_.got_subcommand("prepare"),
        "`prepare` is part of the Python package. Install that with its extra [prepare], and "
        "use the `ortt` that comes with it");
    if (app_.got_subcommand("train")) return RunTrain(arguments, has_recipe);
    if (app_.got_subcommand("run")) run_();
    if (app_.got_subcommand("inspect")) inspect_();
    if (app_.got_subcommand("schema")) schemas_();
    if (app_.got_subcommand("grad")) {
      const v1::Model model = v1::Model::Load(grad_model_);
      CheckResults({grad_output_}, SourcesOf({.model = grad_model_}, model, {}, {}));
      Warn(AtFile(grad_model_, [&] {
        return SaveWithBackward(v1::Access::Unwrap(model), grad_output_, grad_);
      }));
    }
    return 0;
  }

 private:
  void DeclareTrain(CLI::App& app) {
    v1::TrainerOptions& options = train_.subject.options;
    app.footer(Examples({
        "train net.onnx iris.csv --loss cross-entropy --epochs 20 --validation 0.2 -o out.onnx",
        "train resnet.onnx pictures.safetensors --head --train 'head.*' -o out.onnx",
        "train llm.onnx texts.safetensors --loss next-token --lora 8 -o adapter.safetensors",
        "train net.onnx iris.csv --resume --epochs 30 -o out.onnx",
    }));
    AddFiles(app, train_.subject, train_.data);
    AddFile(app, "-o,--output", train_.output,
            "The trained .onnx model, or its weights as .safetensors.")
        ->required();
    AddFile(app, "--checkpoint", train_.checkpoint,
            "Default: the output's name, with .checkpoint.safetensors.");
    AddCount(app, "--checkpoint-every", train_.checkpoint_every,
             "Updates between checkpoints, besides one each epoch.");
    AddCount(app, "--stop-after", train_.stop_after, "Stop early, at this many updates.");
    app.add_flag("--resume", train_.resumes, "Go on from the checkpoint.");
    app.add_flag("--overwrite", train_.overwrites, "Start again, although the checkpoint exists.")
        ->excludes("--resume");
    AddFile(app, "--metrics", train_.metrics, "A CSV file, with a row for each epoch.");
    AddFile(app, "--plot", train_.plot, "An .svg picture of the curves, redrawn after each epoch.");
    app.add_flag_callback(
        "--no-merge", [this] { train_.merges_adapters = false; },
        "Keep adapters beside float weights too.");
    app.add_option("--memory-budget", options.session.memory_budget,
                   "Recompute until a step's tensors fit, as in 500MB.")
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true))
        ->option_text("SIZE");
    app.add_flag(
        "--find-nan", train_.finds_nan,
        "Check each batch's loss and gradients, and name the node that spoils them. Slow.");
    app.add_flag("-q,--quiet", train_.is_quiet, "Print errors only.");

    app.option_defaults()->group(kRecipe);
    AddLoss(app, train_.subject);
    AddAdaptation(app, train_.subject);
    AddChoiceOfWeights(app, options.session);
    AddCount(app, "--epochs", train_.epochs, "Default: 1.");
    AddCount(app, "--batch-size", train_.batch_size, "Default: 32, or the model's fixed size.");
    const auto set_validation = [this](const Names& given) {
      if (given.size() > 1 || !CLI::detail::lexical_cast(given[0], train_.validation)) {
        train_.validation = 0;
        train_.validation_sources = given;
        for (const std::string& source : given) {
          if (!PathOf(source).has_extension() || source.ends_with('%'))
            throw CLI::ValidationError(
                "--validation",
                Format("'{}' is neither a share, such as 0.2, nor a data file", source));
        }
      } else if (!(train_.validation >= 0 && train_.validation <= 1)) {
        throw CLI::ValidationError("--validation",
                                   Format("{} is not a share from 0 to 1", given[0]));
      }
    };
    app.add_option_function<Names>("--validation", set_validation,
                                   "The share of the rows to hold out, or data files of its own.")
        ->allow_extra_args(false)
        ->option_text("SHARE|FILE");
    app.add_flag("--keep-best", train_.keeps_best,
                 "Write the epoch with the least validation loss.");
    AddCount(app, "--patience", train_.patience,
             "Stop once that loss has not fallen for N epochs. Implies --keep-best.");
    app.add_option("--seed", options.session.seed,
                   "For shuffling, the validation split and dropout.");
    app.add_flag_callback(
        "--no-shuffle", [this] { train_.shuffles = false; }, "Keep the rows in their order.");
    AddChoice(app, "--optimizer", uses_sgd_, {{"adamw", false}, {"sgd", true}}, "Default: adamw.");
    app.add_option("--lr", options.schedule.learning_rate, "The learning rate. Default: 0.001.");
    app.add_option("--weight-decay", weight_decay_, "Default: 0.01 for adamw, and 0 for sgd.");
    app.add_option("--momentum", sgd_.momentum, "For sgd. Default: 0.");
    app.add_option("--beta1", adam_.beta1, "For adamw. Default: 0.9.");
    app.add_option("--beta2", adam_.beta2, "For adamw. Default: 0.999.");
    app.add_option("--epsilon", adam_.epsilon, "For adamw. Default: 1e-8.");
    app.add_option("--warmup", options.schedule.warmup_steps,
                   "Updates over which the rate rises from 0.");
    AddChoice(app, "--decay", options.schedule.decay,
              {{"none", v1::Decay::kNone},
               {"linear", v1::Decay::kLinear},
               {"cosine", v1::Decay::kCosine}},
              "How the rate falls to 0 by the last epoch. Default: none.");
    app.add_option("--accumulate", options.accumulation, "Batches for each update. Default: 1.");
    app.add_option("--clip", options.max_gradient_norm,
                   "The largest norm of all the gradients together.");
    AddChoice(app, "--precision", options.precision,
              {{"float32", v1::Precision::kFloat32},
               {"tf32", v1::Precision::kTf32},
               {"bfloat16", v1::Precision::kBFloat16}},
              "For products, convolutions and attention. Weights stay float32. Default: float32.");
    app.add_flag("--keep-padding", train_.data.keeps_padding,
                 "Do not cut the padding from batches of texts.");
    AddCsv(app, train_.data);
  }

  void DeclareRun(CLI::App& app) {
    app.footer(Examples(
        {"run out.onnx test.csv --loss cross-entropy", "run out.onnx new.csv -o predictions.csv",
         "run llm.onnx texts.safetensors --weights adapter.safetensors --loss next-token"}));
    AddFiles(app, run_.subject, run_.data);
    AddLoss(app, run_.subject);
    AddFile(app, "-o,--output", run_.output,
            "All outputs as .safetensors, or the first as .npy or .csv.");
    AddCount(app, "--batch-size", run_.batch_size, "Default: 32, or the model's fixed size.");
    AddCsv(app, run_.data);
  }

  void DeclareGrad(CLI::App& app) {
    app.footer(Examples({"grad model.onnx --portable -o with_backward.onnx"}));
    app.add_option("model", grad_model_, "An .onnx file.")->required();
    AddFile(app, "-o,--output", grad_output_, "The .onnx file to write.")->required();
    AddList(app, "--wrt", "NAME", grad_.wrt,
            "An input or an initializer to differentiate by. Default: the weights.");
    AddList(app, "--of", "NAME", grad_.outputs,
            "An output to differentiate. Default: each float one.");
    app.add_flag("--portable", grad_.portable,
                 "Use standard operators only, for any ONNX runtime.");
  }

  void DeclareInspect(CLI::App& app) {
    app.footer(Examples({"inspect model.onnx --loss cross-entropy --size batch=32",
                         "inspect model.onnx --dot | dot -Tsvg > model.svg"}));
    app.add_option("model", inspect_.subject.model, "An .onnx file.")->required();
    app.add_flag("--all", inspect_.shows_all, "Show each weight, and each node of both passes.");
    AddLoss(app, inspect_.subject);
    AddAdaptation(app, inspect_.subject);
    AddProviders(app, inspect_.subject.options.session);
    AddChoiceOfWeights(app, inspect_.subject.options.session);
    AddList(app, "--size", "SYMBOL=SIZE", inspect_.sizes,
            "A size for planning, such as batch=32. Default: 2.");
    AddStyle(app, "--dot", inspect_.style, Style::kDot, "Print a graph for Graphviz.");
  }

  void DeclareSchema(CLI::App& app) {
    app.footer(Examples({"schema Conv", "schema attention"}));
    app.add_option("operator", schemas_.query, "An operator's name, or text to search for.");
    AddStyle(app, "--markdown", schemas_.style, Style::kMarkdown, "Print a page of documentation.");
  }

  int RunTrain(Names arguments, bool has_recipe) {
    const CLI::App& app = *app_.get_subcommand("train");
    if (train_.checkpoint.empty())
      train_.checkpoint = Path(train_.output).replace_extension(".checkpoint.safetensors");
    if (train_.resumes && !has_recipe) {
      std::istringstream stored(StoredArguments(train_.checkpoint));
      for (std::string line; std::getline(stored, line);) {
        const CLI::Option* option = app.get_option_no_throw(line.substr(0, line.find('=')));
        if (option && option->get_group() == kRecipe && option->empty()) arguments.push_back(line);
      }
      return Parser().Run(arguments, /*has_recipe=*/true);
    }
    for (const CLI::Option* option : app.get_options()) {
      if (option->get_group() != kRecipe) continue;
      for (const std::string& value : option->results()) {
        train_.arguments += option->get_name() +
                            (option->get_expected_max() == 0 || value.empty() ? "" : "=" + value) +
                            "\n";
      }
    }
    for (const char* name : {"--momentum", "--beta1", "--beta2", "--epsilon"}) {
      const bool is_for_sgd = name == std::string_view("--momentum");
      ORTT_CHECK(app.count(name) == 0 || is_for_sgd == uses_sgd_, "{} is for --optimizer {}", name,
                 is_for_sgd ? "sgd" : "adamw");
    }
    if (weight_decay_) adam_.weight_decay = sgd_.weight_decay = *weight_decay_;
    train_.subject.options.optimizer = adam_;
    if (uses_sgd_) train_.subject.options.optimizer = sgd_;
    return train_();
  }

  CLI::App app_{"Trains and inspects ONNX models.", "ortt"};
  Train train_;
  bool uses_sgd_ = false;
  v1::AdamW adam_;
  v1::Sgd sgd_;
  std::optional<double> weight_decay_;
  command::Run run_;
  Path grad_model_, grad_output_;
  v1::DifferentiateOptions grad_;
  Inspect inspect_;
  ShowSchemas schemas_;
};

}  // namespace
}  // namespace ortt::command

int main(int count, char** arguments) {
  try {
    return ortt::command::Parser().Run({arguments + 1, arguments + count});
  } catch (const ortt::OutOfMemory& error) {
    std::fprintf(stderr, "ortt: %s\n", error.what());
  } catch (const std::bad_alloc&) {
    std::fputs("ortt: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ortt: %s\n", ortt::command::Printable(error.what()).c_str());
  }
  return 1;
}
