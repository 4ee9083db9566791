"""Train a small classifier on Fashion-MNIST, validating every 40 steps, then test its best checkpoint."""

import argparse
import shlex
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import torchtopk


class Classifier(nn.Sequential):
    """784 pixels, through the hidden layers, to the log-probabilities of 10 classes."""

    def __init__(self, hidden=(516, 256), dropout=0.5):
        sizes = [784, *hidden]
        layers = [nn.Flatten()]
        for inputs, outputs in pairwise(sizes):
            layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
        super().__init__(*layers, nn.Linear(sizes[-1], 10), nn.LogSoftmax(dim=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sample = Path(__file__).parent / "fashion-mnist-sample"
    parser.add_argument("--data", type=Path, help="a folder of the four idx.gz files (default: a 6,000-image sample)")
    parser.add_argument("--download", action="store_true", help="let torchvision download the full set")
    parser.add_argument("--hidden", type=int, nargs="*", default=[516, 256], help="sizes of the hidden layers")
    parser.add_argument("--epochs", type=int, help="default: 2, or 8 on the sample")
    parser.add_argument("--out", type=Path, default=Path("runs/fashion-mnist"), help="where files are saved")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)

    # The data: a tenth of the training set is held out for validation.
    root = args.data or (args.out / "data" if args.download else sample)
    if args.download:
        datasets.FashionMNIST(root, download=True)
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
    try:
        labelled = torchtopk.load_dataset("fashion-mnist", root, train=True, transform=transform)
        test_set = torchtopk.load_dataset("fashion-mnist", root, transform=transform)
    except FileNotFoundError as error:
        parser.error(str(error))
    train_set, validation_set = torchtopk.split(labelled, 0.1)
    train_loader = DataLoader(train_set, batch_size=64, shuffle=True)
    classes = test_set.classes

    # Training: track() and step() are all that validation adds to the loop.
    model = Classifier(args.hidden).to(args.device)
    criterion, optimizer = nn.NLLLoss(), torch.optim.Adam(model.parameters(), lr=0.001)
    checkpoint = args.out / "best.pt"
    validator = torchtopk.Validator(model, validation_set, every=40, k=(1, 5), save_best=checkpoint)

    def log(result):
        row = validator.history[-1]
        training = f"top-1 {row['train_top1']:.2%}  loss {row['train_loss']:.4f}"
        print(f"step {row['step']:4}  training {training}  |  validation {result}{'  *' * validator.is_best}")

    for _ in range(args.epochs or (8 if root == sample else 2)):
        for images, labels in train_loader:
            images, labels = images.to(args.device), labels.to(args.device)
            optimizer.zero_grad()
            log_probs = model(images)
            criterion(log_probs, labels).backward()
            optimizer.step()
            validator.track(log_probs, labels)
            if result := validator.step():
                log(result)
    if validator.steps % validator.every:  # the steps since the last pass count too
        log(validator.run())

    # Testing: a fresh model with the best weights.
    model = Classifier(args.hidden).to(args.device)
    loaded = torchtopk.load_checkpoint(model, checkpoint)
    result = torchtopk.validate(model, DataLoader(test_set, batch_size=64))
    print(f"\ntest, with the weights of step {loaded.metadata['step']}: {result}")

    image, label = test_set[0]
    prediction = torchtopk.predict(model, image[None], k=10)
    print(f"\nthe first test image (true class: {classes[label]})")
    for index, probability in zip(prediction.classes[0].tolist(), prediction.probabilities[0].tolist(), strict=True):
        print(f"  {probability:7.2%}  {classes[index]}")

    torchtopk.plot_predictions(result, test_set, select="random", count=4).savefig(args.out / "predictions.png")
    torchtopk.plot_history(validator.history).savefig(args.out / "history.png")
    torchtopk.plot_confusion(result, classes=classes).savefig(args.out / "confusion.png")
    torchtopk.plot_calibration(result).savefig(args.out / "calibration.png")
    about = {"weights": str(loaded), "data": f"the Fashion-MNIST test images in {root}"}
    torchtopk.write_report(result, args.out / "report.html", dataset=test_set, history=validator.history, about=about)

    command = ["torchtopk", "eval", checkpoint, "--model", f"{__file__}:Classifier"]
    command += ["--model-arg", f"hidden={args.hidden}", "--data", "fashion-mnist", "--root", root]
    print(f"\nPictures and report.html are in {args.out}. For the same test figures, with the venv active:")
    print(shlex.join(map(str, command)))


if __name__ == "__main__":
    main()
