"""The subcommands of `shoal bench`, and the short form that names no kind."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from shoal.bench import KINDS
from support.bench import bench, refusal, shoal, task, write_config
from support.commands import python, run

TRACE = Path(__file__).parents[1] / "trace/trace_v1"
# What each kind needs at least.
ARGUMENTS = {"workload": ["--model", "tiny"], "replay": ["trace"]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    write_config(tmp_path, {"grads": task(nodes=1)})
    shutil.copytree(TRACE, tmp_path / "trace")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def dry_run(line):
    result = shoal("bench", *shlex.split(line), "--dry-run")
    assert result.code == 0, result
    return result.out


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("", "sweep"),
        ("-n4 -b8 --maxbytes=64 -r 1 -o max,reduce", "sweep -n 4 -b 8 -e 64 -r 1 -o max --collective reduce"),
        ("-n 3 --pairs -e 4K -d half -r 0", "pairs -n 3 -b 4K -d half"),
        ("--block 1K --transfer=write -b 4K --backend Shoal", "transfer -o write --block 1K -b 4K"),
        ("--transfer read --transfer all --framework torch", "transfer"),
        ("tokens=8 --dispatch skewed -d fp8 -g 1", "experts --routing skewed tokens=8 -d fp8"),
        ("tp=2 --compute --model tiny --root 00", "workload --model tiny tp=2 --compute"),
        (
            "grads.collective.iterations=9 -w 2 config.yaml",
            "config config.yaml grads.collective.iterations=9 -w 2",
        ),
        ("--config-name config ~grads.collective.scale_up_algorithm", "config"),
        ("--compute trace --barrier", "replay trace --compute"),
    ],
)
def test_the_short_form_plans_the_same_run_as_the_subcommand(short, full):
    assert dry_run(short) == dry_run(full)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("config.yaml -b 8", "a config or trace and a sweep's flags do not go together"),
        (
            "trace --model tiny --pairs",
            "a config or trace and --model and a sweep's flags do not go together",
        ),
        ("--dispatch all --transfer all --pairs", "--pairs and --transfer and --dispatch do not go together"),
        ("--model tiny --dispatch all -d half", "--model and --dispatch do not go together"),
        ("--pairs -f 4", "--pairs takes one size (-b) and one dtype"),
        ("--pairs -d all", "--pairs takes one size (-b) and one dtype"),
        ("--transfer read -r 1", "--transfer takes sizes, and no collective"),
        ("--transfer read --framework jax", "--transfer measures Shoal's agent"),
        ("--dispatch all --framework jax", "--dispatch needs the framework pytorch"),
        ("--transfer read a=b", '"a=b" needs a config, --model or --dispatch'),
        ("trace a=b", 'a trace takes no settings, such as "a=b"'),
        ("config.yaml --compute", "--compute needs --model or a trace"),
        ("trace config.yaml", '"config.yaml" is one too many'),
        ("config.yaml --config-path .", '"config.yaml" is one too many'),
        ("config.yaml --json config.yaml", "named twice"),
        ("--transfer", "'--transfer' requires an argument"),
        ("config.yaml --iters", "requires an argument"),
        ("--pairs=0", "No such option"),
        ("pair", "did you mean `shoal bench pairs`?"),
        ("transfer -n 3", "bench transfer pairs the ranks up"),
        ("pairs --collective gather", "No such option"),
    ],
)
def test_a_wrong_combination_is_named(line, error):
    assert error in refusal("bench", *line.split())


@pytest.mark.parametrize("kind", KINDS)
def test_a_config_or_trace_may_have_the_name_of_a_kind(folder, kind):
    shutil.copy("config.yaml", kind)
    assert dry_run(f"{kind} barrier=off") == dry_run("config.yaml barrier=off")
    (folder / kind).unlink()
    shutil.copytree("trace", kind)
    assert f"the replay of {kind}" in dry_run(kind)


@pytest.mark.parametrize(
    "line", ["sweep", "sweep -b 8", "config config.yaml", "replay trace", "experts tokens=4"]
)
def test_another_folder_with_the_name_of_a_kind_does_not_hide_that_kind(folder, line):
    without = dry_run(line)
    (folder / line.split()[0]).mkdir()
    assert dry_run(line) == without


def test_a_job_script_with_the_name_of_a_kind_does_not_hide_that_kind(folder):
    without = dry_run("pairs -n 2")
    (folder / "pairs").write_text("#!/bin/sh\nshoal bench pairs -n 2\n")
    assert dry_run("pairs -n 2") == without


def test_options_may_come_before_the_kind():
    assert dry_run("-n 2 experts tokens=4") == dry_run("experts -n 2 tokens=4")


def test_a_file_name_may_begin_with_a_dash():
    shutil.copy("config.yaml", "-b.yaml")
    assert shoal("bench", "--dry-run", "--", "-b.yaml").out == dry_run("config")


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("sweep", "--minbytes --collective --framework --backend --barrier"),
        ("pairs", "--minbytes --backend"),
        ("config", "--config-path --framework --backend --barrier"),
        ("workload", "--model --compute --backend --barrier"),
        ("replay", "--compute --backend"),
        ("transfer", "--minbytes --block --barrier"),
        ("experts", "--routing --backend --barrier"),
    ],
)
def test_each_help_page_shows_only_the_options_of_its_kind(kind, flags):
    page = shoal("bench", kind, "--help", COLUMNS="200").out
    of_some = "minbytes|collective|config-path|model|compute|block|routing|framework|backend|barrier"
    assert set(re.findall(rf"--(?:{of_some})\b", page)) == set(flags.split())
    assert all(words in page for words in (f"shoal bench {kind}", "--ranks", "--dry-run", "--json"))


def test_the_help_of_bench_lists_the_kinds():
    page = shoal("bench", "--help").out
    assert [kind for kind in KINDS if not re.search(rf"(?m)^\W+{kind}  ", page)] == []


def test_a_replay_verifies_collectives_although_one_rank_only_sends_and_the_other_only_receives():
    (step,) = bench("replay", "trace", "--backend", "shoal", "--iters", 1)["steps"]
    assert (step["status"], step["is_replay"]) == ("correct", True)


def test_no_kind_loads_torch_for_a_dry_run():
    code = f"""
        import contextlib, sys
        from shoal.cli import main
        for kind in {list(KINDS)}:
            sys.argv = ["shoal", "bench", kind, *{ARGUMENTS}.get(kind, []), "--dry-run"]
            with contextlib.suppress(SystemExit):
                main()
        print("torch" in sys.modules)
    """
    result = run(python(code))
    assert len(re.findall(r"(?m)^\d+ tasks? for", result.stdout)) == len(KINDS), result
    assert result.stdout.endswith("False\n")
