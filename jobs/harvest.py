"""Harvest one file with several models in turn, each into a store of its own. Submit it again to resume.

    ray job submit --working-dir jobs -- python harvest.py /shared/prompts.jsonl /shared/stores \
        meta-llama/Llama-3.1-8B-Instruct mistralai/Mistral-7B-Instruct-v0.3 --accelerator A40
"""

import argparse
import sys

import probestore as ps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file of prompts that the head node can read")
    parser.add_argument("out", help="a directory that every node sees, or an s3:// URL")
    parser.add_argument("models", nargs="+", help="hub names, or directories that every node sees")
    parser.add_argument("--layers", default="all")
    parser.add_argument("--tokens", default="all", choices=["all", "last"])
    parser.add_argument("--workers", type=int)
    parser.add_argument("--accelerator")
    parser.add_argument("--gpus-per-worker", type=int)
    options = vars(parser.parse_args())
    data_path, output_directory, models = options.pop("data"), options.pop("out"), options.pop("models")
    for model in models:
        store_name = model.strip("/").replace("/", "--")
        print(
            ps.harvest(
                data_path, model, f"{output_directory.rstrip('/')}/{store_name}.zarr", address="auto", **options
            ),
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except ps.ProbestoreError as error:
        sys.exit(f"error: {error}")
