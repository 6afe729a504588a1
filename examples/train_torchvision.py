"""Train a small Faster R-CNN from scratch on a built dataset, and score it with pycocotools.

pip install torch torchvision
cocoshard sample my-coco
cocoshard build my-coco out
python examples/train_torchvision.py out my-coco/annotations/instances_val.json
"""

import argparse
from itertools import chain, islice, repeat

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils.data import DataLoader
from torchvision.models import mobilenet_v2
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.transforms import v2

import cocoshard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def small_detector(num_classes, size):
    """One that learns the sample on a CPU. For real data, take one of torchvision's own."""
    backbone = mobilenet_v2().features[:7]
    backbone.out_channels = 32
    return FasterRCNN(
        backbone,
        num_classes,
        min_size=size,
        rpn_anchor_generator=AnchorGenerator([(size // 8, size // 4, size // 2)]),
        rpn_pre_nms_top_n_train=300,
        rpn_post_nms_top_n_test=100,
        box_batch_size_per_image=32,
    )


def train(model, rows, args):
    loader = DataLoader(
        rows, args.batch_size, shuffle=True, collate_fn=rows.collate, num_workers=args.workers
    )
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.learning_rate, args.steps)
    model.train()
    losses = []
    batches = islice(chain.from_iterable(repeat(loader)), args.steps)
    for step, (images, targets) in enumerate(batches, 1):
        targets = [{key: own[key].to(DEVICE) for key in ("boxes", "labels")} for own in targets]
        loss = sum(model([image.to(DEVICE) for image in images], targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 50 == 0 or step == args.steps:
            print(f"step {step}: loss {sum(losses) / len(losses):.3f}", flush=True)
            losses.clear()


@torch.no_grad()
def predict(model, rows):
    model.eval()
    for images, targets in DataLoader(rows, 4, collate_fn=rows.collate):
        found = model([image.to(DEVICE) for image in images])
        for target, own in zip(targets, found, strict=True):
            yield {"image_id": target["image_id"], **own}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", help="what `cocoshard build` wrote")
    parser.add_argument("truth", help="the source's COCO file that lists the images to score")
    parser.add_argument("--split", default="validation", help="the split to score")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--size", type=int, default=128, help="of a picture's shorter side")
    parser.add_argument("--workers", type=int, default=2, help="processes that read the rows")
    args = parser.parse_args()

    torch.manual_seed(0)
    flip = v2.RandomHorizontalFlip()
    rows = cocoshard.DetectionDataset(args.dataset, "train", "torchvision", transform=flip)
    scored = cocoshard.DetectionDataset(args.dataset, args.split, "torchvision")
    model = small_detector(rows.num_classes, args.size).to(DEVICE)
    train(model, rows, args)

    predictions = list(predict(model, scored))
    results = cocoshard.to_results(
        args.dataset, predictions, split=args.split, target="torchvision"
    )
    if not results:
        raise SystemExit("The model finds nothing yet. Give it more --steps.")
    truth = COCO(args.truth)
    truth.dataset.setdefault("info", {})  # Some versions of pycocotools insist on it.
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    # The file may list more images, as when --split-ratios divided it.
    evaluation.params.imgIds = [prediction["image_id"] for prediction in predictions]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()


if __name__ == "__main__":
    main()
