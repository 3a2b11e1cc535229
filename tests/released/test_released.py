"""What release 0.1.0 gave its users still holds. A later release may add arguments, flags and fields, and no more."""

import json
import pickle
import subprocess
import sys
from pkgutil import resolve_name

import pytest

from hf_padkit import Generation, LengthGroupedBatchSampler, LengthGroupedStream, Report, UnifiedCollator
from hf_padkit.collator.unified import collator_for
from hf_padkit.rnn import SequenceCollator
from tests.released import observing
from tests.released.observing import DATA, LENGTHS
from tests.support.zoo import tiny_model


def released(name):
    return json.loads((DATA / f"{name}.json").read_text())


def cases_of(name):
    return pytest.mark.parametrize(
        ("name", "then"), [pytest.param(*case, id=case[0]) for case in released(name).items()]
    )


def unpickled(name):
    return pickle.loads((DATA / "pickles" / f"{name}.pkl").read_bytes())


def cut_to(now, then):
    """`now` without the fields that were added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: cut_to(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [cut_to(*pair) for pair in zip(now, then, strict=True)]
    return now


def types_of(value):
    if isinstance(value, dict):
        return {key: types_of(item) for key, item in value.items()}
    return [types_of(item) for item in value] if isinstance(value, list) else type(value).__name__


@cases_of("signatures")
def test_signatures_only_gain_optional_arguments(name, then):
    assert name in observing.public_names() or "." in name.partition(":")[2], "no longer exported"
    now = observing.parameters_of(resolve_name(name))
    if then is None:
        assert now is None
        return
    assert [parameter for parameter in now if parameter in then] == then
    positional = [parameter for parameter in then if "POSITIONAL" in parameter[1]]
    assert now[: len(positional)] == positional
    assert not [added for added in now if added not in then and added[0] != "*" and added[2] is None]


@cases_of("flags")
def test_flags_keep_their_values_and_defaults(name, then):
    assert cut_to(observing.flags_of(name), then) == then


def test_the_profile_keeps_its_fields_and_figures():
    then = released("reports")["profile"]
    assert cut_to(observing.report_of("profile"), then) == then


def test_the_check_keeps_its_fields_and_verdicts():
    now, then = observing.report_of("check-consistency"), released("reports")["check-consistency"]
    for part in ("cases", "hazards"):
        names = [entry["name"] for entry in then[part]]
        now[part] = [entry for entry in now[part] if entry["name"] in names]
        verdicts = [{key: entry[key] for key in ("name", "status", "cause") if key in entry} for entry in then[part]]
        assert cut_to(now[part], verdicts) == verdicts
    assert (now["format"], now["ok"], now["model"]) == (then["format"], then["ok"], then["model"])
    # The figures are rounding errors and the environment is the machine's, so only their types can be held.
    assert types_of(cut_to(now, then)) == types_of(then)


@cases_of("seeded")
def test_a_seed_draws_what_it_drew(name, then):
    assert observing.SEEDED[name]() == then


@pytest.mark.filterwarnings("ignore::UserWarning")
@cases_of("collators")
def test_pickled_collators_give_the_same_batches(name, then):
    collator = unpickled(name)
    assert isinstance(collator, SequenceCollator if name.startswith("rnn") else UnifiedCollator)
    if name in ("padding_free", "padding_free_used"):  # these know no model, and now need one, as a Trainer gives it
        assert observing.collated(collator, then["rows"]) == ["refused"]
        collator = collator_for(tiny_model("llama"), collator)
    pickled_again = pickle.loads(pickle.dumps(collator))
    assert observing.collated(collator, then["rows"]) == then["batches"]
    assert observing.collated(pickled_again, then["rows"]) == then["batches"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", sorted((DATA / "pickles_69d64d3").iterdir()), ids=lambda path: path.stem)
def test_collators_that_store_verdicts_by_name_give_the_same_batches(path):
    """These are the collators of `freeze.collators()` that know a model, pickled in format 1 at that commit."""
    then = released("collators")[path.stem]
    assert observing.collated(pickle.loads(path.read_bytes()), then["rows"]) == then["batches"]


@cases_of("samplers")
def test_pickled_samplers_and_streams_go_on_as_before(name, then):
    for batches in (unpickled(name), pickle.loads(pickle.dumps(unpickled(name)))):
        assert isinstance(batches, LengthGroupedBatchSampler if "state" in then else LengthGroupedStream)
        if "state" in then:
            assert (cut_to(batches.state_dict(), then["state"]), len(batches)) == (then["state"], then["length"])
        assert observing.two_epochs(batches) == then["epochs"]


def test_pickled_generations_and_reports_open_whole():
    generations, report, then = pickle.loads((DATA / "results.pkl").read_bytes())
    assert generations == [Generation(**values) for values in then["generations"]]
    assert isinstance(report, Report) and cut_to(report.to_dict(), then["report"]) == then["report"]
    assert "Consistent: 5 cases pass" in repr(report) and "right_padding" in report._repr_html_()


def test_generate_is_found_under_the_name_that_pickles_gave_it():
    assert resolve_name("hf_padkit.inference.generation:generate") is resolve_name("hf_padkit:generate")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sampler_state_resumes_at_the_same_batch(ranks):
    then = released("sampler_state")
    sampler = LengthGroupedBatchSampler(LENGTHS, **then["options"], num_replicas=ranks)
    sampler.load_state_dict(then["state"])
    assert list(sampler) == then["rest_by_ranks"][str(ranks)]


@pytest.mark.processes
def test_a_pickle_opens_in_a_process_that_has_not_imported_padkit():
    code = "import pickle, sys; print(list(pickle.load(sys.stdin.buffer)))"
    stored = (DATA / "pickles" / "sampler.pkl").read_bytes()
    out = subprocess.run([sys.executable, "-c", code], input=stored, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(out) == released("samplers")["sampler"]["epochs"][0]
