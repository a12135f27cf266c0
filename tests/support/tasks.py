"""Task files for lm-evaluation-harness, with their data."""

from functools import partial

import yaml

from tests.support.commands import write_jsonl


def use_only_local_tasks(patch=setattr):
    """The harness's own tasks take long to list."""
    import datasets.config
    import lm_eval.tasks

    patch(datasets.config, "HF_HUB_OFFLINE", True)
    patch(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    patch(lm_eval.tasks, "TaskManager", partial(lm_eval.tasks.TaskManager, include_defaults=False))


def write_task(folder, name, items, **settings):
    folder.mkdir(exist_ok=True)
    files = {"data_files": {"test": str(write_jsonl(folder / f"{name}.jsonl", items))}, "cache_dir": str(folder / ".c")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | {"doc_to_text": "q", "doc_to_target": "a"} | settings))
    return folder


def write_choice_task(folder, items, name="own_choice"):
    settings = {"output_type": "multiple_choice", "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]}
    return write_task(folder, name, items, **settings)
