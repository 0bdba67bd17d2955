"""The uncommitted diff: git takes it back, and it holds no secret."""

import pytest

import otel_ml
from otel_ml._collect.provenance import diff, git, redaction
from support import repositories, terminal
from support.repositories import recorded, write

HF_TOKEN = "hf_" + "a1B2" * 9


@pytest.fixture
def code(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")
    monkeypatch.setenv("OTEL_ML_DIRECTORY", str(tmp_path / "data"))
    return tmp_path / "code"


def record_and_apply(code):
    """Returns a clone with the recorded patch applied, and what `show --diff` printed."""
    otel_ml.init(capture="default,diff", strict=True).close()
    shown, clone = terminal.run("show", "--diff"), code.parent / "clone"
    repositories.git(code.parent, "clone", code, clone)
    repositories.git(clone, "apply", input=shown.out.encode())
    return clone, shown


def contents(folder):
    paths = (path for path in folder.rglob("*") if ".git" not in path.parts and not path.is_dir())
    return {
        str(path.relative_to(folder)): (path.lstat().st_mode, path.read_bytes()) for path in paths
    }


def test_the_patch_restores_the_tree(code):
    names = ["a b/ü.py", 'quo"te\t.txt', "staged.py", "both.py", "gone", "moved", "link", "run.sh"]
    repositories.make(code, {**dict.fromkeys(names, "one\n\ntwo\n"), "dos.txt": "a\r\nb\r\n"})
    write(code, {"staged.py": "staged\n", "both.py": "staged\n", "new.py": "é\n", "empty": ""})
    repositories.git(code, "add", ".")
    repositories.git(code, "mv", "moved", "elsewhere")
    tokens = 'token = tokenizer(text)\ndef f(token: int, api_key=None):\n  g({"token": token})\n'
    write(code, {"both.py": tokens, "a b/ü.py": "no end", "dos.txt": "a\r\nc\r\n"})
    write(code, {'quo"te\t.txt': "diff --git a/x b/x\n\x0c\x1b[31m\u2028\n"})
    (code / "gone").unlink()
    (code / "link").unlink()
    (code / "link").symlink_to("run.sh")
    (code / "run.sh").chmod(0o755)

    clone, shown = record_and_apply(code)

    assert contents(clone) == contents(code)
    assert shown.err == ""


def test_secrets_stay_out_and_the_rest_still_applies(code):
    files = [".env", "deploy/server.pem", "hf_token.txt", "config.yaml", "model.py", "notes.md"]
    old = 'API_KEY = "s3cr3t"\nlr = 1\n'
    repositories.make(code, {**dict.fromkeys(files, "start\n"), "near.py": old})
    write(code, dict.fromkeys([*files[:3], "untracked.txt"], "s3cr3t\n"))
    write(code, {"config.yaml": "start\nwandb_api_key: s3cr3t\nlr: 3\n"})
    write(code, {"model.py": f"start\nload({HF_TOKEN!r})\n", "near.py": old.replace("1", "2")})
    write(code, {"notes.md": "-----BEGIN RSA PRIVATE KEY-----\ns3cr3t\n"})

    clone, shown = record_and_apply(code)

    stored = str(otel_ml.read().events().to_pylist())
    assert "s3cr3t" not in stored and HF_TOKEN not in stored
    assert (clone / "config.yaml").read_text() == "start\nwandb_api_key: [redacted]\nlr: 3\n"
    (found,) = recorded("diff")
    assert set(found["left_out"]) == {*files[:3], "notes.md", "near.py"}
    assert set(found["redacted"]) == {"config.yaml", "model.py"}
    assert "# +lr = 2\n" in shown.out and "# Left out: .env (may hold secrets)\n" in shown.out
    assert "not complete" in shown.err


def test_what_is_too_large_or_no_text_is_named_and_does_not_crowd_out_the_code(code):
    files = {
        "a.ipynb": "cell\n" * diff.MAX_BYTES,
        "b.json": "x" * 20_000,
        "c.bin": b"\0\1",
        "d.txt": b"caf\xe9\n",
    }
    repositories.make(code, dict.fromkeys([*files, "z.py"], "start\n"))
    write(code, {**files, "z.py": "changed\n"})

    clone, _ = record_and_apply(code)

    assert (clone / "z.py").read_text() == "changed\n"
    assert recorded("diff")[0]["left_out"] == {
        "a.ipynb": "too large",
        "b.json": "a line is too long",
        "c.bin": "binary, or too large",
        "d.txt": "not UTF-8",
    }
    assert "--diff prints the patch, less 4 left out" in terminal.run("show").out


def test_git_is_not_read_without_end(code, monkeypatch):
    monkeypatch.setattr(git, "MAX_OUTPUT_BYTES", 10_000)
    repositories.make(code, dict.fromkeys(["a.py", "b.txt", "c.py"], "start\n"))
    write(code, {"a.py": "changed\n", "b.txt": "line\n" * 100_000, "c.py": "changed\n"})

    clone, _ = record_and_apply(code)

    assert (clone / "a.py").read_text() == "changed\n"
    assert recorded("diff")[0]["left_out"] == {"b.txt": "too large", "c.py": "too large"}


def test_a_changed_submodule_is_named(code):
    repositories.make(code / "library")
    repositories.make(code, {"a.py": "start\n"})
    write(code, {"a.py": "changed\n", "library/train.py": "changed\n"})

    record_and_apply(code)

    assert recorded("diff")[0]["left_out"] == {"library": "a submodule"}


@pytest.mark.parametrize(
    "line",
    [
        'os.environ["HF_TOKEN"] = "s3cr3t"',
        'os.environ.setdefault("WANDB_API_KEY", "s3cr3t")',
        'wandb.login(key="s3cr3t")',
        'load(name, token="s3cr3t", n=n)',
        '    api_key: str | None = "s3cr3t"',
        'config = {"lr": lr, "password": "s3cr3t"}',
        'url = f"https://me:s3cr3t@{host}/x"',
        "x = y  # password=s3cr3t",
        "export HF_TOKEN=s3cr3t",
        "git clone https://me:s3cr3t@host/x",
        'run("tool --token s3cr3t")',
    ],
)
def test_a_secret_in_python_is_redacted(line):
    assert "s3cr3t" not in redaction.scrub_code(line)


@pytest.mark.parametrize(
    "line",
    [
        "token = ids[0]",
        "load(name, token=args.token, api_key=key)",
        'HF_TOKEN = os.environ["HF_TOKEN"]',
        "    token: torch.Tensor",
        'if token == "the":',
        'tokenizer.pad_token = "<pad>"',
        'parser.add_argument("--token", type=str)',
        'row = {"token": token, "id": 3}',
        "next_token = logits.argmax(-1)",
    ],
)
def test_python_that_only_names_a_secret_is_kept(line):
    assert redaction.scrub_code(line) == line
