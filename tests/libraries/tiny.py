"""Models and data as small as the libraries allow."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[PAD]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz"]


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, num_key_value_heads=1, **sizes | changes)
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]")


def trainer(model, folder, **changes):
    rows = torch.randint(2, len(WORDS), (8, 6), generator=torch.Generator().manual_seed(1))
    options = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(str(folder), **options | changes)
    return transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in rows])


def save_diffusion_pipeline(folder):
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=4, **blocks)
    diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).save_pretrained(folder)


def regression(base):
    """A LightningModule of the package that `base` is from, which notes where and how it computed."""

    class Regression(base):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, x):
            y = self.layer(x)
            self.computed = y.device.type, y.dtype
            return y.float().square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Regression()


def rows():
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(2))


def fit(package, batch_size=8, **options):
    model = regression(package.LightningModule)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    package.Trainer(max_steps=3, **quiet, **options).fit(
        model, torch.utils.data.DataLoader(rows(), batch_size)
    )
    return model


def place_of(model):
    return next(model.parameters()).device.type
