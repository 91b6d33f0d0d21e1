"""A training script in four styles, for `whole_runs`. It knows nothing of stepbench."""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

BATCH, STEPS, EPOCHS = 32, 800, 20


class Images(Dataset):
    def __init__(self, batches):
        self.size, self.pixels = batches * BATCH, torch.randn(256, 3, 24, 24)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": self.pixels[index % 256].flip(2), "labels": index % 10}


class Net(nn.Sequential):
    def __init__(self):
        features = nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Conv2d(24, 24, 3, 2), nn.ReLU()
        super().__init__(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(2400, 10))

    def forward(self, x, labels):
        return {"loss": cross_entropy(super().forward(x), labels)}


def loaders(steps):
    return DataLoader(Images(steps), BATCH, shuffle=True), DataLoader(Images(steps // 2), BATCH)


def plain(steps, accelerator=None):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    train, held = loaders(steps)
    if accelerator:
        model, optimizer, train, held = accelerator.prepare(model, optimizer, train, held)
    for _ in range(EPOCHS):
        print("epoch begins")
        model.train()
        for batch in train:
            optimizer.zero_grad()
            loss = model(**batch)["loss"]
            accelerator.backward(loss) if accelerator else loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            print(sum(model(**batch)["loss"].item() for batch in held))
        scheduler.step()
        accelerator.save_state("state") if accelerator else torch.save(
            model.state_dict(), "last.pt"
        )


def accelerate(steps):
    from accelerate import Accelerator

    plain(steps, Accelerator(cpu=True))


def lightning(steps):
    from lightning import LightningModule, Trainer

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Net()

        def on_train_epoch_start(self):
            print("epoch begins")

        def training_step(self, batch, _):
            self.log("loss", loss := self.model(**batch)["loss"])
            return loss

        def validation_step(self, batch, _):
            self.log("held_out", self.model(**batch)["loss"], batch_size=BATCH)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"accelerator": "cpu", "max_epochs": EPOCHS, "enable_progress_bar": False}
    Trainer(**options).fit(Classifier(), *loaders(steps))


def trainer(steps):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Marker(TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            print("epoch begins")

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        eval_strategy="steps",
        eval_steps=steps // 2,
        save_steps=steps // 4,
        disable_tqdm=True,
        report_to="none",
        use_cpu=True,
    )
    data = {"train_dataset": Images(steps), "eval_dataset": Images(steps // 4)}
    Trainer(Net(), arguments, callbacks=[Marker()], **data).train()


if __name__ == "__main__":
    styles = {style.__name__: style for style in (plain, accelerate, lightning, trainer)}
    parser = argparse.ArgumentParser()
    parser.add_argument("style", choices=styles)
    parser.add_argument("--times", type=int, default=1, help="how much longer an epoch is to be")
    given = parser.parse_args()
    styles[given.style](STEPS * given.times)
