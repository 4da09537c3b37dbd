"""`grt sunstone extract | train | evaluate | recalibrate | index | search`."""

import argparse
import json
from pathlib import Path
from typing import Any

from .arguments import parse_device, parse_positive_int
from .terminal import escape_unprintable

_HEAD_HELP = "a head's directory or Hub id, a published .pt file, or v1, v2 or v3"


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("sunstone", help="search photos by text, with a frozen vision-language model")
    parser.set_defaults(extra="sunstone")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    index = subcommands.add_parser("index", help="create or update the index of a photo directory")
    index.add_argument("photos", type=Path, help="the photo directory, searched recursively")
    index.add_argument("--index", type=Path, metavar="DIRECTORY", help="the index location (default: PHOTOS/.sunstone)")
    heads = index.add_mutually_exclusive_group()
    heads.add_argument("--head", help=f"{_HEAD_HELP} (default: the previous head, or one fitted on the photos)")
    heads.add_argument("--own-head", action="store_true", help="discard an earlier --head, and fit one on the photos")
    index.add_argument(
        "--describe",
        type=parse_positive_int,
        default=1000,
        metavar="N",
        help="generate captions until N photos have one (1000)",
    )
    _add_extraction_options(index)
    index.set_defaults(run=_run_index)

    search = subcommands.add_parser("search", help="find photos by a text or by an image")
    search.add_argument("index", type=Path, help="an indexed photo directory, or the index itself")
    search.add_argument("query", nargs="+", help="the query text or, with --image, a photo")
    search.add_argument("--image", action="store_true", help="the query is a photo: find similar photos")
    search.add_argument("--top", type=parse_positive_int, default=10, metavar="N", help="the number of results (10)")
    search.add_argument("--head", help=f"use another head for this search: {_HEAD_HELP}")
    search.add_argument("--html", type=Path, metavar="FILE", help="also write a page of thumbnails")
    search.add_argument("--overwrite", action="store_true", help="replace that page if it exists")
    search.add_argument("--json", action="store_true", help="print JSON")
    _add_device_option(search)
    search.set_defaults(run=_run_search)

    extract = subcommands.add_parser("extract", help="read the states of photos and their captions")
    extract.add_argument("photos", type=Path, help="the photo directory, searched recursively")
    extract.add_argument("states", type=Path, help="the output directory; an interrupted run is resumed")
    extract.add_argument("--head", help=f"extract the states that this head requires: {_HEAD_HELP}")
    _add_extraction_options(extract)
    extract.set_defaults(run=_run_extract)

    train = subcommands.add_parser("train", help="fit a head on extracted states")
    train.add_argument("states", type=Path, help="a directory created by extract or index")
    _add_output_arguments(train)
    train.add_argument("--recipe", choices=["default", "v1", "v2", "v3", "cosine"], default="default")
    train.add_argument(
        "--text-encoder",
        nargs="?",
        const="shipped",
        metavar="PATH_OR_ID",
        help="encode texts with a GRT checkpoint (default: shipped), so that queries need no backbone",
    )
    train.add_argument("--drift", type=Path, metavar="STATES", help="v3: the same photos, read on another runtime")
    train.add_argument(
        "--jitter", type=float, metavar="LENGTH", help="v2: the maximum shift norm (default: scaled from 30)"
    )
    train.add_argument("--seed", type=int, default=0)
    train.set_defaults(run=_run_train)

    evaluate = subcommands.add_parser("evaluate", help="score a head on captioned photos that it was not trained on")
    _add_head_and_states_arguments(evaluate)
    evaluate.add_argument("--json", action="store_true", help="print JSON")
    evaluate.set_defaults(run=_run_evaluate)

    recalibrate = subcommands.add_parser("recalibrate", help="center a head on another runtime's or domain's states")
    _add_head_and_states_arguments(recalibrate)
    _add_output_arguments(recalibrate)
    recalibrate.add_argument("--images-only", action="store_true", help="keep the text mean even if there are captions")
    recalibrate.set_defaults(run=_run_recalibrate)


def _add_extraction_options(parser: argparse.ArgumentParser) -> None:
    captions = parser.add_mutually_exclusive_group()
    captions.add_argument("--no-captions", action="store_true", help="ignore metadata files and earlier --captions")
    captions.add_argument("--captions", type=Path, metavar="FILE", help="JSONL, CSV or COCO JSON (default: metadata.*)")
    parser.add_argument("--caption-column", metavar="NAME", help="default: captions, caption, text or description")
    parser.add_argument("--backbone", metavar="PATH_OR_ID", help="default: HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument(
        "--layers", nargs="+", metavar="LAYER", help="such as 9 or 9:last (default: eight, evenly spaced)"
    )
    parser.add_argument(
        "--processor", type=_parse_json_object, metavar="JSON", help="settings for the backbone's processor"
    )
    parser.add_argument(
        "--max-pixels",
        type=parse_positive_int,
        metavar="N",
        help="downscale photos to N pixels (other backbones: 500000)",
    )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 where it is fast"
    )
    parser.add_argument("--batch-size", type=parse_positive_int, default=8, metavar="N", help="photos per batch (8)")
    _add_device_option(parser)


def _add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=_parse_device_or_auto, help="such as cpu or cuda:1; auto shards a backbone across devices"
    )


def _add_head_and_states_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("head", help=_HEAD_HELP)
    parser.add_argument("states", type=Path, help="a directory created by extract or index")
    parser.add_argument(
        "--other-build", action="store_true", help="the states are from a quantised or renamed copy of its backbone"
    )


def _add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, help="the new head's directory")
    parser.add_argument("--overwrite", action="store_true", help="replace the head in that directory")


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except ValueError, TypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from None


def _parse_device_or_auto(text: str) -> str:
    return text if text == "auto" else parse_device(text)


def _get_read_options(args: argparse.Namespace) -> Any:
    from dataclasses import fields

    from ..sunstone import ReadOptions

    return ReadOptions(**{field.name: getattr(args, field.name) for field in fields(ReadOptions)})


def _load_head_argument(args: argparse.Namespace) -> Any:
    from ..sunstone import load_head

    return None if args.head is None else load_head(args.head)


def _check_output(args: argparse.Namespace, other_inputs: list[Any]) -> None:
    from ..files.atomic import check_output
    from ..sunstone_head import SunstoneHead

    check_output(args.output, args.overwrite, [args.states, *filter(None, other_inputs)])
    if args.output.exists() and any(args.output.iterdir()):
        SunstoneHead.check_directory(args.output)


def _save_head(head: Any, args: argparse.Namespace) -> None:
    from ..files.atomic import atomic_directory

    with atomic_directory(args.output, args.overwrite) as temporary_path:
        head.save_pretrained(temporary_path)


def _run_index(args: argparse.Namespace) -> None:
    from ..sunstone import build_index

    index = build_index(
        args.photos,
        args.index,
        _load_head_argument(args),
        _get_read_options(args),
        own_head=args.own_head,
        caption_target_count=args.describe,
    )
    print(f"{len(index.photos):,} photos are indexed in {index.store.directory}")


def _run_search(args: argparse.Namespace) -> None:
    from ..files.atomic import atomic_file, check_output
    from ..sunstone import PhotoIndex
    from ..sunstone.page import render_results_page

    query = " ".join(args.query)
    index = PhotoIndex(args.index, _load_head_argument(args), args.device)
    if args.html:
        captions_path = (index.store.get_setting("captions") or {}).get("file")
        inputs = [query if args.image else None, index.store.directory, index.photo_directory, captions_path, args.head]
        check_output(args.html, args.overwrite, filter(None, inputs))
    hits = (index.search_image if args.image else index.search)(query, args.top)
    if args.html:
        title = f"Photos like {Path(query).name}" if args.image else query
        with atomic_file(args.html, args.overwrite) as temporary_path:
            temporary_path.write_bytes(render_results_page(title, hits, index.get_captions()))
    if args.json:
        print(json.dumps([{"path": str(hit.path), "score": hit.score} for hit in hits], indent=2))
    else:
        for hit in hits:
            print(f"{hit.score:6.3f}  {escape_unprintable(str(hit.path))}")


def _run_extract(args: argparse.Namespace) -> None:
    from ..sunstone import extract

    head = _load_head_argument(args)
    store = extract(args.photos, args.states, _get_read_options(args), head.config if head else None)
    caption_count = sum(len(photo.texts) for photo in store.list_captioned_photos())
    print(
        f"{store.directory} contains the states of {len(store.list_photos()):,} photos and {caption_count:,} captions"
    )


def _run_train(args: argparse.Namespace) -> None:
    from ..sunstone import Store, TrainOptions, train

    _check_output(args, [args.drift, args.text_encoder])
    store = Store(args.states)
    drift = Store(args.drift) if args.drift else None
    encoder = None
    if args.text_encoder is not None:
        from ..checkpoints.loading import load

        encoder = load(args.text_encoder)
    head = train(store, TrainOptions(args.recipe, encoder, drift, args.jitter, seed=args.seed))
    _save_head(head, args)
    image_views, text_views = (" ".join(map(str, views)) for views in (head.config.image_views, head.config.text_views))
    print(
        f"saved {args.output}: images from layers {image_views}, "
        f"texts from {f'layers {text_views}' if text_views else 'the encoder'}"
    )


def _run_evaluate(args: argparse.Namespace) -> None:
    from ..sunstone.fitting import Store, evaluate, select_evaluation_photos

    head = _load_head_argument(args)
    store = Store(args.states)
    photos = select_evaluation_photos(store, head)
    recalls = evaluate(head, store, photos, args.other_build)
    if args.json:
        print(json.dumps({"photos": len(photos)} | recalls, indent=2))
        return
    print(f"{f'{len(photos):,} photos':28}  R@1    R@5    R@10")
    for direction, by_rank in recalls.items():
        print(f"{direction.replace('_', ' '):28}" + "".join(f"{value:7.3f}" for value in by_rank.values()))


def _run_recalibrate(args: argparse.Namespace) -> None:
    from ..sunstone import Store, recalibrate

    _check_output(args, [args.head])
    _save_head(recalibrate(_load_head_argument(args), Store(args.states), args.images_only, args.other_build), args)
    print(f"saved {args.output}")
