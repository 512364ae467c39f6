"""Short training runs, by the real trainers."""

import lightning
import peft
import torch
import transformers
from lightning.pytorch import callbacks
from models import llama
from torch import nn


def trainer_run(folder, with_adapter=False, steps=24, every=4):
    model = llama()
    if with_adapter:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 20, (64, 12))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=every,
        logging_steps=every,
        warmup_steps=steps // 2,
        learning_rate=2e-3,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    return folder


class Regressor(lightning.LightningModule):
    """Its first block is frozen for two epochs, and its biases start at zero."""

    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh())
                for _ in range(3)
            )
        )
        self.head = nn.Linear(width, 1)
        self.unused = nn.Linear(2, 2)
        for block in self.blocks:
            nn.init.zeros_(block[0].bias)

    def on_train_epoch_start(self):
        self.blocks[0].requires_grad_(self.current_epoch >= 2)

    def training_step(self, x):
        loss = (self.head(self.blocks(x)) - x[:, :1]).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.001, total_iters=20)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def lightning_run(folder):
    torch.manual_seed(0)
    averaging = callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.99))
    saving = callbacks.ModelCheckpoint(folder, monitor="loss", save_top_k=-1, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=6,
        callbacks=[averaging, saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
    )
    trainer.fit(Regressor(), torch.utils.data.DataLoader(torch.randn(64, 16), batch_size=8))
    return folder


def edit_save(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)
