"""Secrets in printed text. None of these values is real."""

import os
import time

import pytest

from otel_ml._base.secrets import OutputScrubber, scrub

RANDOM = "Zq8vLm2xWp7rTn4kYb6cHd1f"
HEX = "3f786850e387550fdab836ed7e6dc881de23001b"
KEY_LINE = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"


def scrubbed(*lines, **environment):
    scrubber = OutputScrubber(environment)
    return [scrubber.scrub(line) for line in lines]


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("id {} ok", "AKIA" + "IOSFODNN7EXAMPLE"),
        ("aws_secret_access_key = {}", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"),
        ("https://b.s3.amazonaws.com/x?X-Amz-Security-Token={}&a=1", RANDOM),
        ("https://b.s3.amazonaws.com/x?X-Amz-Signature={}", HEX),
        ("login({})", "hf_" + RANDOM * 2),
        ("{}", "ghp_" + RANDOM * 2),
        ("{}", "github_pat_" + RANDOM * 2),
        ("{}", "sk-proj-" + RANDOM * 2),
        ("{}", "wandb_v1_" + RANDOM * 2),
        ("{}", "xoxb-" + RANDOM),
        ("{}", "AIza" + (RANDOM * 2)[:35]),
        ("posting to https://hooks.slack.com/{}", "services/T0/B0/" + RANDOM),
        ("+ wandb login {}", HEX),
        ("WANDB_API_KEY={}", HEX),
        ("Your API key: {}", HEX),
        ("authorization: bearer {}", RANDOM),
        ("Authorization: Bearer {}", RANDOM),
        ("Authorization: Basic {}", "bWU6cHc="),
        ("{}", "eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.SflKxwRJSMeKKF2Q"),
        ("postgresql://me:{}@db:5432/runs", "hunter2"),
        ("git clone https://{}@example.com/a", RANDOM),
        ("export DB_PASSWORD={}", "123456"),
        ("password: {}", "hunter"),
        ("api_key={}", "abc"),
        ("token={}", "abc123"),
        ("  hub_token: {}", RANDOM),
        ("  wandb_api_key ................ {}", HEX),
        ("api_key     = '{}'", "two words"),
        ('{{"client_secret":"{}"}}', RANDOM),
        ('{{\\"api_key\\": \\"{}\\"}}', RANDOM),
        ("{{'x-api-key': b'{}'}}", RANDOM),
        ('password="{}', "cut short"),
        ("train.py --lr 1 --hf-token {} --fast", RANDOM),
        ("error: token: {}", RANDOM),
        ("--config --token={}", RANDOM),
        ("--env HF_TOKEN={}", RANDOM),
        ("using secret token={}", RANDOM),
        ("credentials: token: {}", RANDOM),
        ("auth=Auth(password={})", "hunter2"),
        ("secrets: {{'password': '{}'}}", "hunter2"),
        ('"private_key": "-----BEGIN PRIVATE KEY-----\\n{}\\n-----END PRIVATE KEY-----"', KEY_LINE),
    ],
)
def test_a_secret_goes(line, secret):
    (found,) = scrubbed(line.format(secret))

    assert not any(secret[at : at + 3] in found for at in range(len(secret) - 2) if at > 9), found
    assert secret[:9] not in found and secret[-5:] not in found, found


@pytest.mark.parametrize(
    "line",
    [
        "tokens=512 eos_token: 2 tokenizer=gpt2 max_new_tokens=20 pad_token='<pad>'",
        "'eos_token': '</s>', bos_token=\"<|endoftext|>\", 'token': None, use_auth_token=True",
        f"commit {HEX} sha256:{HEX}{HEX[:24]}",
        "loss/token: 0.23456789012345678, time_to_first_token=12.5ms s_per_token=1.5e-05",
        "{'loss_per_token': 1e-05} consumed tokens: 1234567890123 | next_token='the'",
        "SyntaxError: invalid token: expected a name",
        "NoCredentialsError: Unable to locate credentials",
        "Found credentials in shared credentials file: ~/.aws/credentials",
        "KeyError: 'HF_TOKEN'",
        "key=lr, sort_key: name, keys=['a'], passed=3, first pass: done, PWD=/home/me/project",
        "if token == expected_value_1:",
        "wandb: View run at https://wandb.ai/me/project/runs/3k2j1h4g",
        "tcp://10.0.0.1:29500 abfss://container@account/x git@github.com:a/b.git",
        "hf_hub_download(task-specific-model-with-a-rather-long-name) the bearer of news",
        "--tokenizer gpt2-medium-1 --token-dropout 0.1 --password --next",
        "Enter password: ",
        "hf_token_path: /home/me/.cache/huggingface/token1",
    ],
)
def test_a_look_alike_stays(line):
    assert scrubbed(line) == [line]


def test_the_values_of_secret_variables_go_wherever_they_stand():
    places = {"PWD": "/home/me/project", "HF_TOKEN_PATH": "/run/hf-token", "SHELL": "/bin/bash"}
    harmless = {**places, "TOKENIZERS_PARALLELISM": "disabled", "DB_PASSWORD": "a"}
    line = " ".join(harmless.values())

    assert scrubbed(f"run-{HEX}!", line, WANDB_API_KEY=HEX, **harmless) == ["run-[redacted]!", line]


@pytest.mark.parametrize("prefix", ["", "[rank0]:   "])
def test_a_private_key_goes_line_by_line(prefix):
    lines = ["-----BEGIN RSA PRIVATE KEY-----", KEY_LINE, KEY_LINE, "dGhlZW5k=="]
    lines += ["-----END RSA PRIVATE KEY-----", "done"]

    found = scrubbed(*(prefix + line for line in lines))

    assert found == [prefix + line for line in ["[redacted]"] * 4 + lines[-2:]]


def test_a_private_key_without_an_end_does_not_take_the_log_with_it():
    found = scrubbed("-----BEGIN PRIVATE KEY-----", KEY_LINE, "abc=", "step 1", "done")

    assert found[3:] == ["step 1", "done"]


HOSTILE = ["a", "a ", " ", ".", "a=", "a: ", "://", "://a:", "eyJ-", "eyJ", "sk-", "token=", "--a "]
HOSTILE += ["token=<", "token='", "token: a", "Bearer ", "bearer a", "-----BEGIN ", "key ", "A/"]


@pytest.mark.parametrize("piece", HOSTILE)
def test_the_work_grows_no_faster_than_the_line(piece):
    def cpu_s(chars):
        scrubber = OutputScrubber({"A_TOKEN": "a" * 99 + "b"})
        scrubber.note_gap()
        line, began = "key " + piece * (chars // len(piece)) + "!", time.thread_time()
        scrubber.scrub(line, unfinished=True)
        return time.thread_time() - began

    # Quadratic work would take 256 times as long.
    assert cpu_s(64_000) < 64 * cpu_s(4_000) + 0.05


@pytest.mark.parametrize(
    "text",
    [
        "Command '['upload', 'k3y-of-th3-job']' failed",
        "['train.py', '--hf-token', 'abcd12345678']",
        "train.py --password abcd12345678",
        'parser.add_argument("--wandb-key", default="abcd12345678")',
        "wandb login " + "abcd12345678" * 4,
    ],
)
def test_what_the_console_hides_is_hidden_in_all_other_text(text, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "k3y-of-th3-job")

    for hidden in (scrub(text), OutputScrubber(os.environ).scrub(text)):
        assert "[redacted]" in hidden and "abcd1" not in hidden and "k3y" not in hidden


def test_ordinary_flags_and_words_are_no_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "disabled")
    text = "--max-token 100000000 --tokenizer gpt2-medium-v1 mode disabled; give --token or log in"

    assert scrub(text) == text
