from pathlib import Path

import pytest

from hdtrain.config.compose import compose
from hdtrain.config.sweep import expand_sweep
from hdtrain.errors import UserError


def configs(*overrides):
    return [compose(run) for run in expand_sweep(["+stage=hd2", *overrides])]


def test_each_combination_has_its_folder_and_all_share_a_cache():
    runs = configs("train.seed=range(1,3)", "hd.layout=count:1,full", r"run.dir=my runs,1/\${x}")
    assert [(Path(run.run.dir).name, run.train.seed, run.hd.layout) for run in runs[1:3]] == [
        ("hd.layout=full+train.seed=1", 1, "full"),
        ("hd.layout=count_1+train.seed=2", 2, "count:1"),
    ]
    assert len({run.run.dir for run in runs}) == 4
    assert {run.data.cache_dir for run in runs} == {"my runs,1/${x}/.cache"}


def test_more_values_or_another_order_leave_the_folders_as_they_were():
    few = {run.run.dir for run in configs("hd.skip=true,false", "hd.window=null,4")}
    assert few < {run.run.dir for run in configs("hd.window=8,4,null", "hd.skip=false,true")}


def test_lists_paths_groups_and_stage_keys_can_be_swept():
    assert [run.data.train for run in configs("data.train=[a,b],[c]")] == [["a", "b"], ["c"]]
    assert [run.model.moe.experts for run in configs("model=glob(tiny*)")] == [0, 4]
    assert [run.optim.lr for run in configs("stages.hd2.optim.lr=1e-4,1e-5")] == [1e-4, 1e-5]
    runs = configs("data.train=../a b,../a/b", "data.cache_dir=mine")
    assert [(run.data.train, run.data.cache_dir) for run in runs] == [("../a b", "mine"), ("../a/b", "mine")]
    assert runs[0].run.dir != runs[1].run.dir and all(Path(run.run.dir).parent.name == "default" for run in runs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.seed=1", "needs a key with several values"),
        ("train.seed=1,1", "would share the folder train.seed=1"),
        ("train.seed=1,2 train.seed=3", "given twice"),
        ("train.sed=1,2", "Did you mean train.seed"),
        ("train.seed=1,x", "train.seed: "),
        ("train.seed=1,,2", "Cannot read the values of train.seed"),
        ("train.seed=range(1000000000)", "more than 1000 runs"),
        ("optim.lr=interval(0,1)", "has no list of values"),
        ("model=glob(none*)", "gives no value"),
        ("train.seed=glob(*)", "is no group"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        configs(*overrides.split())
