"""Score a pretrained ImageNet network on a folder of images, and name each image's five best classes."""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import torchtopk


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="images in class folders, or with their class in their names")
    parser.add_argument("--labels", help="a file that labels them, such as a CSV of file names and class names")
    parser.add_argument("--model", default="vgg16", help="a torchvision name, or a timm name: timm/vgg16.tv_in1k")
    parser.add_argument("--out", type=Path, default=Path("runs/imagenet"), help="where files are saved")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    # The weights bring their preprocessing and their class list, which the labels are matched to by name.
    try:
        model = torchtopk.load_model(args.model)
        transform = model.recipe.transform()
        images = torchtopk.ImageSet(args.folder, labels=args.labels, classes=model.classes, transform=transform)
    except (ValueError, OSError, ImportError) as error:
        parser.exit(1, f"error: {error}\n")

    loader = DataLoader(images, batch_size=16)
    result = torchtopk.validate(model.module.to(args.device), loader, k=(1, 5, 10), fast=args.device == "cpu")

    for index, best in zip(result.samples.index.tolist(), result.samples.classes[:, :5].tolist(), strict=True):
        print(f"{images.relative_paths[index]}: {', '.join(images.classes[one] for one in best)}")
    print()
    for k, accuracy in result.accuracy.items():
        print(f"rank-{k} accuracy: {accuracy:.2%} ({int(result.hits(k).sum())} of {result.count})")
    print(f"loss: {result.loss:.4f}")

    torchtopk.plot_predictions(result, images, select="random").savefig(args.out / "predictions.png")
    torchtopk.plot_confusion(result, classes=images.classes).savefig(args.out / "confusion.png")
    torchtopk.plot_calibration(result).savefig(args.out / "calibration.png")
    about = {"model": model.name, "weights": model.weights, "preprocessing": str(model.recipe), "data": args.folder}
    torchtopk.write_report(result, args.out / "report.html", dataset=images, about=about)
    print(f"Pictures and report.html are in {args.out}.")


if __name__ == "__main__":
    main()
