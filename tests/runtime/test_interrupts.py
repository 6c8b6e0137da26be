"""Ctrl-C is never lost."""

import signal

import pytest

from mmd_scale.runtime import interrupts


class PressesCtrlCWhenDeleted:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_within_a_finaliser_stops_the_loop():
    rounds = 0
    with pytest.raises(KeyboardInterrupt), interrupts.held() as raise_if_pressed:
        for _ in range(5):
            raise_if_pressed()
            rounds += 1
            PressesCtrlCWhenDeleted()
    assert rounds == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_in_the_last_round_is_raised_at_the_end():
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        PressesCtrlCWhenDeleted()


def test_a_second_ctrl_c_does_not_wait():
    presses = 0
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        for _ in range(5):
            presses += 1
            signal.raise_signal(signal.SIGINT)
    assert presses == 2


def test_a_program_keeps_its_own_handler():
    seen = []
    signal.signal(signal.SIGINT, lambda number, _: seen.append(number))
    with interrupts.held():
        signal.raise_signal(signal.SIGINT)
    assert seen == [signal.SIGINT]
