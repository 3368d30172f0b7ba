"""The peer of `bench augment`: the paper's augmentation of the pixels, on one thread."""

import random
from itertools import cycle, islice
from pathlib import Path

import torch
from PIL import Image
from timing import parse_arguments, run_benchmark
from torchvision.transforms import functional


def load_augmented_image(path: Path) -> torch.Tensor:
    """Returns the augmented and normalised image, `[3, height, width]`."""
    image = Image.open(path).convert("RGB")
    if random.random() < 0.5:
        image = functional.hflip(image)
    if random.random() < 0.5:
        image = functional.resize(image, random.choice([400, 500, 600]))
        width, height = (random.randint(384, min(side, 600)) for side in image.size)
        top = random.randint(0, image.height - height)
        left = random.randint(0, image.width - width)
        image = functional.crop(image, top, left, height, width)
    image = functional.resize(image, random.randrange(480, 801, 32), max_size=1333)
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    return functional.normalize(functional.to_tensor(image), mean, std, inplace=True)


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(1)
    random.seed(0)
    paths = list(islice(cycle(sorted(Path(args.data).glob("train*/*.jpg"))), 64))
    run_benchmark(
        lambda: sum(load_augmented_image(path).numel() for path in paths), args.repeats
    )


if __name__ == "__main__":
    main()
