"""Fine-tune a DETR-family model on a built dataset, and score it with pycocotools.

pip install torch torchvision transformers timm scipy
cocoshard sample my-coco
cocoshard build my-coco out
python examples/finetune_detr.py out my-coco/annotations/instances_val.json
"""

import argparse
from itertools import chain, islice, repeat

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import cocoshard


def train(model, processor, rows, args):
    loader = torch.utils.data.DataLoader(
        rows, args.batch_size, shuffle=True, collate_fn=rows.collate, num_workers=args.workers
    )
    # The new class head has everything to learn, and the rest should only be nudged.
    head, rest = [], []
    for name, parameter in model.named_parameters():
        is_head = any(word in name for word in ("class_labels", "class_embed", "score_head"))
        (head if is_head else rest).append(parameter)
    groups = [{"params": rest}, {"params": head, "lr": 100 * args.learning_rate}]
    optimizer = torch.optim.AdamW(groups, args.learning_rate, weight_decay=1e-4)
    model.train()
    losses = []
    batches = islice(chain.from_iterable(repeat(loader)), args.steps)
    for step, (images, targets) in enumerate(batches, 1):
        batch = processor(images=images, annotations=targets, return_tensors="pt")
        labels = [{k: v.to(model.device) for k, v in row.items()} for row in batch.pop("labels")]
        loss = model(**batch.to(model.device), labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        losses.append(loss.item())
        if step % 10 == 0 or step == args.steps:
            print(f"step {step}: loss {sum(losses) / len(losses):.3f}", flush=True)
            losses.clear()


@torch.no_grad()
def predict(model, processor, rows):
    model.eval()
    for image, target in rows:
        outputs = model(**processor(images=image, return_tensors="pt").to(model.device))
        sizes = [(image.height, image.width)]
        [found] = processor.post_process_object_detection(outputs, threshold=0, target_sizes=sizes)
        yield {"image_id": target["image_id"], **found}


def evaluate(results, truth_file):
    truth = COCO(truth_file)
    truth.dataset.setdefault("info", {})  # Some versions of pycocotools insist on it.
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    # The file may list more images, as when --split-ratios divided it.
    evaluation.params.imgIds = list({result["image_id"] for result in results})
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", help="what `cocoshard build` wrote")
    parser.add_argument("truth", help="the source's COCO file that lists the images to score")
    parser.add_argument("--split", default="validation", help="the split to score")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--size", type=int, default=480, help="of a picture's shorter side")
    parser.add_argument("--workers", type=int, default=2, help="processes that read the rows")
    parser.add_argument("--save", metavar="FOLDER", help="where to keep the model")
    args = parser.parse_args()

    torch.manual_seed(0)
    rows = cocoshard.DetectionDataset(args.dataset, "train", target="detr")
    scored = cocoshard.DetectionDataset(args.dataset, args.split, target="detr")
    names = rows.class_names
    size = {"shortest_edge": args.size, "longest_edge": args.size * 5 // 3}
    processor = AutoImageProcessor.from_pretrained(args.model, size=size, do_pad=True)
    model = AutoModelForObjectDetection.from_pretrained(
        args.model,
        id2label=dict(enumerate(names)),
        label2id={name: index for index, name in enumerate(names)},
        ignore_mismatched_sizes=True,
    ).to("cuda" if torch.cuda.is_available() else "cpu")

    train(model, processor, rows, args)
    if args.save:
        model.save_pretrained(args.save)
        processor.save_pretrained(args.save)
    predictions = predict(model, processor, scored)
    evaluate(cocoshard.to_results(args.dataset, predictions, split=args.split), args.truth)


if __name__ == "__main__":
    main()
