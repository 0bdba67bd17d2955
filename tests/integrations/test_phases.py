"""The phases of PyTorch loops that know nothing of us."""

import copy
import itertools
import pickle
import subprocess
import sys
import threading
import traceback

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils.checkpoint import checkpoint

import otel_ml
from otel_ml._hooks.phases import numbering
from support.frameworks import curve, steps, values
from support.phases import (
    FORWARD,
    OPTIMIZER,
    OTHER,
    Descent,
    Net,
    every,
    loader,
    recorded,
    spend,
    times,
    virtual_time,  # noqa: F401
)

pytestmark = pytest.mark.usefixtures("virtual_time")

X = torch.ones(1, 2)


@pytest.fixture(autouse=True)
def no_hook_is_left_out(said):
    yield
    assert not said("will not be recorded")


@pytest.fixture
def model():
    return Net()


@pytest.fixture
def optimizer(model):
    return Descent(model)


def watched(**options):
    return otel_ml.init(capture=["phases"], **options)


def train(model, optimizer, batch=X):
    model(batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    spend(OTHER)


def test_each_step_has_each_phase_once_and_nothing_else(model, optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    metric = torch.nn.MSELoss()
    with watched():
        for _ in range(2):
            for batch in loader():
                spend(OTHER)
                train(model, optimizer, batch)
                scheduler.step()
                metric(batch, batch)
                spend(OTHER)

    assert recorded() == every(6, times())


def test_nothing_is_timed_unless_it_is_asked_for(model, optimizer):
    with watched():
        pass
    with otel_ml.init() as ctx:
        train(model, optimizer)
        ctx.report({"loss": 1})

    assert recorded() == {}


def test_accumulated_batches_add_up_and_the_loss_is_part_of_forward(model, optimizer):
    with watched():
        for index, batch in enumerate(loader(6), 1):
            output = model(batch)
            spend(FORWARD)
            torch.nn.MSELoss()(output, batch).backward()
            if index % 3 == 0:
                optimizer.step()

    assert recorded() == every(2, times(data=3, forward=6, backward=3))


def test_several_passes_may_share_one_backward_and_a_fetch_may_come_within_one(model, optimizer):
    batches = iter(loader(9))
    with watched():
        for _ in range(3):
            loss = model(next(batches)).sum() + model(next(batches)).sum()
            next(batches)
            loss.backward()
            optimizer.step()

    assert recorded() == every(3, times(data=3, forward=2, backward=2))


def outside_the_loop(model, mode=torch.no_grad):
    with mode():
        for batch in loader(4):
            model(batch)


def inside_the_loop(model, batches=None):
    for batch in batches or loader(4):
        with torch.no_grad():
            model(batch)


def with_gradients(model):
    for batch in loader(4):
        model(batch)


def in_eval_mode(model, batches=None):
    model.eval()
    for batch in batches or loader(4):
        model(batch)
    model.train()


def with_no_loader(model):
    with torch.no_grad():
        model(X), model(X)


def with_an_attack(model):
    model.eval()
    for batch in loader(4):
        torch.autograd.grad(model(batch.requires_grad_()).sum(), batch)
    model.train()


EVALUATIONS = {
    "no_grad": outside_the_loop,
    "inference_mode": lambda model: outside_the_loop(model, torch.inference_mode),
    "no_grad for each batch": inside_the_loop,
    "cut short": lambda model: inside_the_loop(model, itertools.islice(loader(9), 4)),
    "only eval mode": in_eval_mode,
    "only eval mode, no loader": lambda model: in_eval_mode(model, [X, X]),
    "not even eval mode": with_gradients,
    "no loader": with_no_loader,
    "autograd.grad": with_an_attack,
}


@pytest.mark.parametrize("when", ["before the fetch", "after the fetch"])
@pytest.mark.parametrize("evaluate", EVALUATIONS.values(), ids=EVALUATIONS)
def test_an_evaluation_is_in_no_step(model, optimizer, evaluate, when):
    with watched():
        evaluate(model)
        for index, batch in enumerate(loader(4)):
            if index % 2 and when == "after the fetch":
                evaluate(model)
            spend(OTHER)
            train(model, optimizer, batch)
            if index % 2 and when == "before the fetch":
                evaluate(model)

    assert recorded() == every(4, times())


def test_with_no_loader_the_wait_for_data_is_not_called_zero(model, optimizer):
    with watched():
        for _ in range(3):
            train(model, optimizer)
            with_no_loader(model)

    assert recorded() == every(3, times(data=None))


def test_a_model_may_be_trained_in_eval_mode(model, optimizer):
    model.eval()
    with watched():
        for batch in loader():
            train(model, optimizer, batch)

    assert recorded() == every(3, times())


def test_a_teacher_is_part_of_forward_and_an_evaluated_copy_is_not(model, optimizer):
    teacher, average = Net().eval(), Net()
    with watched():
        for index, batch in enumerate(loader(8)):
            with torch.no_grad():
                batch = teacher(batch)
            train(model, optimizer, batch)
            if index % 4 == 3:
                inside_the_loop(average)

    assert recorded() == {0: times()} | every(range(1, 8), times(forward=2))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_pass_that_is_done_again_within_backward_belongs_to_backward(reentrant):
    class Saving(Net):
        def forward(self, x):
            def block(x):
                return Net.forward(self, x).sin()

            return checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)

    optimizer = Descent(model := Saving())
    with watched():
        for batch in loader():
            train(model, optimizer, batch)

    assert recorded() == every(3, times(backward=1.01))


def test_what_a_closure_does_is_not_the_optimizers(model):
    optimizer, calls = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3), []

    def closure():
        calls[-1] += 1
        optimizer.zero_grad()
        (loss := model(X).square().sum()).backward()
        spend(OPTIMIZER)
        return loss

    with watched():
        for _ in range(2):
            calls.append(0)
            optimizer.step(closure)

    assert min(calls) > 1
    assert list(recorded().values()) == [
        times(data=None, forward=n, backward=n, optimizer=n) for n in calls
    ]


def test_gradients_from_autograd_grad_count_as_backward(model, optimizer):
    with watched():
        for batch in loader():
            model.layer.bias.grad, *_ = torch.autograd.grad(model(batch).sum(), model.layer.bias)
            optimizer.step()

    assert recorded() == every(3, times())


def test_the_two_optimizers_of_a_gan_make_one_step(model, optimizer):
    other = Descent(critic := Net())
    with watched() as ctx:
        for step, batch in enumerate(loader(4), 50):
            train(critic, other, batch)
            train(model, optimizer, batch)
            ctx.report({"loss": 1}, step=step)

    assert recorded() == every(range(50, 54), times(forward=2, backward=2, optimizer=2))


def test_an_optimizer_that_takes_over_goes_on_counting(model):
    with watched():
        for optimizer in [Descent(model), Descent(model)]:
            for batch in loader():
                train(model, optimizer, batch)

    assert list(recorded()) == list(range(len(recorded()))) and len(recorded()) >= 5
    assert sum(values("time/optimizer")) == 6 * OPTIMIZER


def test_an_optimizer_that_wraps_another_counts_once(model, optimizer):
    class Lookahead(torch.optim.Optimizer):
        def step(self):
            optimizer.step()
            spend(OPTIMIZER)

    with watched():
        outer = Lookahead(model.parameters(), {})
        for batch in loader():
            train(model, outer, batch)

    assert recorded() == every(3, times(optimizer=2))


def test_a_step_that_the_scaler_skips_is_still_a_step(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    with watched():
        for index, batch in enumerate(loader()):
            scaler.scale(model(batch).sum() * (torch.inf if index == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    assert recorded() == {0: times(), 1: times(optimizer=0), 2: times()}


def test_under_accelerate_a_step_is_one_that_the_optimizer_really_takes(model, optimizer, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, batches, held_out = accelerator.prepare(model, optimizer, loader(6), loader())
    with watched():
        for _ in range(2):
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).sum())
                    optimizer.step()
            inside_the_loop(model, held_out)

    # Its loader is one batch ahead.
    expected = [times(data=n, forward=2, backward=2) for n in (3, 2, 1)]
    assert recorded() == dict(enumerate(expected * 2))


def test_other_threads_and_workers_add_nothing_and_any_thread_may_train(model, optimizer):
    def on_a_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        return thread

    def loop():
        for batch in loader(num_workers=1, collate_fn=lambda rows: Net()(rows[0]).detach()):
            on_a_thread(lambda: with_gradients(model))
            train(model, optimizer, batch)

    with watched() as ctx:
        on_a_thread(loop)
        trainer = on_a_thread(loop)
        assert ctx._run.thread_id == trainer.ident

    assert recorded() == every(6, times(data=0))


def test_models_and_optimizers_are_copied_and_pickled_with_nothing_of_ours(model):
    optimizer = torch.optim.Adam(model.parameters())
    with watched():
        train(model, optimizer)
        saved = pickle.dumps((model, optimizer))
        train(*pickle.loads(saved))
        copied = copy.deepcopy((model, optimizer))
        train(*copied)

    assert b"otel_ml" not in saved and model._compiled_call_impl is None
    assert vars(copied[0]).keys() == vars(Net()).keys()
    assert sum(values("time/forward")) == 3 * FORWARD


@pytest.mark.parametrize("part", ["data", "forward", "backward", "optimizer"])
def test_an_error_shows_no_frame_of_ours_and_the_loop_may_go_on(model, optimizer, part):
    def fail(*_):
        raise ZeroDivisionError

    with watched():
        with pytest.raises(ZeroDivisionError) as caught:
            if part == "data":
                next(iter(loader(collate_fn=fail)))
            elif part == "forward":
                with model.layer.register_forward_hook(fail):
                    model(X)
            elif part == "backward":
                with model.layer.bias.register_hook(fail):
                    model(X).sum().backward()
            else:
                optimizer.step(fail)
        for batch in loader():
            train(model, optimizer, batch)

    assert not [f for f in traceback.extract_tb(caught.tb) if "src/otel_ml" in f.filename]
    assert list(recorded()) == [0, 1, 2] and recorded()[1] == recorded()[2] == times()


@pytest.mark.parametrize(
    ("first", "stride", "each", "expected"),
    [
        (0, 1, 1, range(8)),
        (1, 1, 1, range(1, 9)),
        (8000, 1, 1, range(8000, 8008)),
        (8000, 1, 3, range(8000, 8008)),
        (4096, 4096, 1, range(8)),  # Tokens.
    ],
)
@pytest.mark.parametrize("moment", ["before", "after"])
def test_steps_are_the_scripts_own(model, optimizer, first, stride, each, expected, moment):
    with watched() as ctx:
        for index in range(8):
            model(X).sum().backward()
            if moment == "after":
                optimizer.step()
            if index % each == 0:
                ctx.report({"loss": 1}, step=first + index * stride)
            if moment == "before":
                optimizer.step()
        assert ctx._run.steps.current == expected[-1] + 1

    assert list(recorded()) == list(expected)


def test_reports_without_a_step_are_numbered_as_they_would_be(model, optimizer):
    with watched() as ctx:
        for index in range(9):
            train(model, optimizer)
            if index % 3 == 2:
                ctx.report({"loss": 1})

    assert steps("loss") == [0, 1, 2] and list(recorded()) == list(range(9))


def test_a_script_that_counts_anew_in_each_epoch_repeats_no_timer(model, optimizer):
    with watched() as ctx:
        for _ in range(3):
            for step in range(3):
                train(model, optimizer)
                ctx.report({"loss": 1}, step=step)

    assert list(recorded()) == list(range(9))


@pytest.mark.parametrize("kind", ["counts its steps", "does not, and reports are few"])
def test_a_resumed_attempt_goes_on_from_the_earlier_one(model, kind):
    state, counts = None, kind == "counts its steps"
    for first in (0, 10):
        adam, sgd = torch.optim.Adam(model.parameters()), Descent(model, momentum=0.9)
        optimizer = adam if counts else sgd
        if state:
            optimizer.load_state_dict(state)
        with watched(trial="resumed") as ctx:
            for step in range(first, first + 10):
                train(model, optimizer)
                if not counts and step % 5 == 4:
                    ctx.report({"loss": 1}, step=step)
        state = optimizer.state_dict()

    assert curve("time/forward") == list(range(20))


@pytest.mark.parametrize(("first", "stride", "expected"), [(8001, 1, 8001), (4096, 4096, 0)])
def test_a_trackers_steps_are_taken_if_they_count_optimizer_steps(
    model, optimizer, first, stride, expected
):
    from torch.utils.tensorboard import SummaryWriter

    with otel_ml.init(capture="phases,trackers"), SummaryWriter() as writer:
        for index in range(5):
            train(model, optimizer)
            writer.add_scalar("loss", 1.0, first + index * stride)

    assert list(recorded()) == list(range(expected, expected + 5))
    assert otel_ml.read().trials()["step"].to_pylist() == [expected + 4]


def test_a_scripts_own_optimizer_class_is_pickled_without_us(model):
    import cloudpickle

    class Muon(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            return "stepped"

    with watched():
        pickled = cloudpickle.dumps(Muon(model.parameters(), 0.1))
        assert cloudpickle.loads(pickled).step() == "stepped"
    receiver = (
        "import pickle, sys; sys.modules['otel_ml'] = None; pickle.load(sys.stdin.buffer).step()"
    )
    subprocess.run([sys.executable, "-c", receiver], input=pickled, check=True)


def test_a_job_that_never_says_where_it_resumed_is_not_waited_for(model, monkeypatch):
    monkeypatch.setattr(numbering, "MAX_HELD_STEPS", 4)
    train(model, optimizer := Descent(model, momentum=0.9))
    with watched() as ctx:
        for _ in range(6):
            train(model, optimizer)
        assert ctx.flush(60) and list(recorded()) == list(range(6))


def test_each_trial_of_a_process_has_its_own_steps(model, optimizer):
    with watched() as ctx:
        for name, count in (("a", 1), ("b", 3)):
            with ctx.trial(name):
                for _ in range(count):
                    train(model, optimizer)

    rows = otel_ml.read().metrics("time/forward").to_pylist()
    assert [(row["trial"], row["step"]) for row in rows] == [("a", 0), ("b", 0), ("b", 1), ("b", 2)]


@pytest.mark.parametrize("reports", [True, False])
def test_the_users_own_timers_win(model, optimizer, reports):
    batches = iter(loader(4))
    with watched() as ctx:
        for step in range(4):
            with ctx.timer("data"):
                batch = next(batches)
            model(batch).sum().backward()
            with ctx.timer("optimizer"):
                optimizer.step()
            if reports:
                ctx.report({"loss": 1, "time/backward": 7}, step=step)

    assert [set(step) for step in recorded().values()] == [set(times())] * 4
    assert max(values("time/optimizer")) < OPTIMIZER and 1 not in values("time/data")
    assert set(values("time/backward")) == {7 if reports else times()["backward"]}
