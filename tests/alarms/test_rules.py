"""Mistakes in a condition, an alarm or a file fail at set-up, and say where and what."""

import codecs
import pickle
import random
import subprocess
import sys

import pytest

from otel_ml import Alarm, ConfigError
from otel_ml._alarms.language import expression, parser, rules
from otel_ml._alarms.language.expression import Compare, Number, Term
from otel_ml._alarms.translators import prometheus
from support import ROOT
from support.alarms import Story

FILE = """\
# Règles
[[alarm]]
name = "précision"
when = '''last("val/précision") < 0.6
          and step() > 100'''
for_s = 120
then = ["https://hooks.example/abc", ["echo", "a b"]]
"""
LOADED = Alarm(
    "précision",
    'last("val/précision") < 0.6\n          and step() > 100',
    120,
    ["https://hooks.example/abc", ["echo", "a b"]],
)


@pytest.mark.parametrize(
    ("when", "place", "hint"),
    [
        ('lats("loss") > 1', "lats", "Did you mean last?"),
        ('avg("loss", 5) > 1', "avg", "Did you mean mean?"),
        ("loss > 1", "loss", 'write last("loss")'),
        ("last(loss) > 1", "loss", "name in quotes"),
        ('last("loss") > ', "", "Expected a number"),
        ('last("loss")', "last", "Compare it"),
        ('last("loss") = 1', "=", "Compare with =="),
        ('last("a") > 1 && last("b") > 1', "&&", "Write 'and'"),
        ('last("a") > 1 and last("b")', 'last("b")', "Compare it"),
        ('mean("loss") > 1', ")", 'mean("name", window_s)'),
        ('mean("loss", 0) > 1', "0", "number of seconds"),
        ('mean("loss", 5m) > 1', "m)", "times are in seconds"),
        ("last(“loss”) > 1", "“", "straight quotes"),
        ('last("loss) > 1', '"', "never closed"),
        ("nonfinite() > 0", "nonfinite", "true or false"),
        ('last("loss") == nan', "nan", "nonfinite()"),
        ('last("loss", gpu=1) > 1', "gpu", "only by rank="),
        ("any_trial(all_trials(nonfinite()))", "all_trials", "cannot be nested"),
        ('last("hw.gpu.utilization") < 10%', "%", "fraction"),
        ("__import__('os')", "__import__", "There is no function"),
        ("1 < 2", "1", "reads no data"),
        ("", "", "Expected a number"),
        ("\n  step() >\n  and nonfinite()", "and", "Expected a number"),
        ('last("é😀") > lats("b")', "lats", "Did you mean last?"),
        ("val.acc > 1", "val", 'write last("val.acc")'),
        ("loss = 1", "loss", "Compare with =="),
        ("nonfinite() or (loss = 1)", "loss", "Compare with =="),
        ("step > 1", "step", "Expected ( after step"),
        ("(step() > 1", "(step", "never closed"),
        ("step() > 1) or (nonfinite()", ") or", "closes nothing"),
        ("step() > 1 AND nonfinite()", "AND", "Expected an operator"),
        ("nonfinite() nonfinite()", "nonfinite", "'and', 'or'"),
        ("step() > 1,000", "step", "no comma"),
        ("step() > 2 (1 + 1)", "2", "Put an operator"),
        ("abs(1, step()) > 1", "abs", "Write abs(number)"),
        ("step() > 1e999", "1e999", "too large"),
        # Python would accept these.
        ('last("a" "b") > 1', '"a"', "comma"),
        ("step() > 1 # or nonfinite()", "#", "no meaning"),
        ("step() ** 2 > 1", "* 2", "Expected a number"),
        ("step() // 2 > 1", "/ 2", "Expected a number"),
        ("step() > 0x10", "x10", "no unit"),
        ("step() is 1", "is", "another operator"),
        ("nonfinite() or True", "True", "To read a metric"),
        ('last(*"a") > 1', "*", "name in quotes"),
    ],
)
def test_a_mistake_is_pointed_at(when, place, hint):
    with pytest.raises(ConfigError, match="Alarm 'a'") as caught:
        Alarm("a", when)

    message, shown, caret = str(caught.value).split("\n")
    assert hint in message
    assert shown[caret.index("^") :].startswith(place)


@pytest.mark.parametrize(
    ("when", "same"),
    [
        ("0 < step() < 9", "0 < step() and step() < 9"),
        ("step() - 1 - 2 * 3 > 1_000", "((step() - 1) - (2 * 3)) > 1e3"),
        (
            "not step() > 1 or nonfinite() and step() < 1",
            "(not (step()>1)) or (nonfinite() and step()<1)",
        ),
        ("mean('a\"b', window_s=5,) > .5", 'mean("a\\"b", 5) > 0.5'),
        ("-step() * 2 > --(1)", "((-step()) * 2) > 1"),
    ],
)
def test_it_reads_like_python(when, same):
    assert parser.parse(when) == parser.parse(same)


@pytest.mark.parametrize(
    ("when", "same"),
    [
        ("\n    step()\n  >\r\n\t1\n      or nonfinite()\n", "step() > 1 or nonfinite()"),
        ("step()\xa0>\u2028\x1c1", "step() > 1"),
        ("007 < step() < 0_10.", "7 < step() < 10"),
        pytest.param(f"step() > {'0' * 5000}1", "step() > 1", id="5000 digits"),
        ("step()>0or step()<1.and nonfinite()", "step() > 0 or step() < 1 and nonfinite()"),
        ('mean(name="a", 5) > 1', 'mean("a", 5) > 1'),
        ('mean(window_s\n= 5, "a") > 1', 'mean("a", 5) > 1'),
        ('last("a", rank=00, 60) > 1', 'last("a", 60, rank="0") > 1'),
    ],
)
@pytest.mark.filterwarnings("error")
def test_it_is_spelled_more_freely_than_python(when, same):
    assert parser.parse(when) == parser.parse(same)


@pytest.mark.parametrize(
    ("arguments", "name", "where"),
    [
        (r'"a\nb\d\x\N{"', r"a\nb\d\x\N{", {}),
        (r"""'\'\"\\'""", "'\"\\", {}),
        ('"a\\\nb"', "a\\\nb", {}),
        ('"\r\0\ud800 # 1or x= (é"', "\r\0\ud800 # 1or x= (é", {}),
        ('"hw.x", cpu.mode="user", a..b.=1e3', "hw.x", {"a..b.": "1000", "cpu.mode": "user"}),
        ('"hw.x", None=1, class="a", not=2', "hw.x", {"None": "1", "class": "a", "not": "2"}),
    ],
    ids=range(6),
)
@pytest.mark.filterwarnings("error")
def test_names_and_attributes_stay_as_typed(arguments, name, where):
    term = Term("last", name, where=tuple(where.items()))

    assert parser.parse(f"last({arguments}) > 1") == Compare(">", term, Number(1))


@pytest.mark.parametrize(
    "when",
    [
        "1+" * 147 + "step() > 1",
        "(" * 23 + "step()" + ")" * 23 + " > 1",
        "abs(" * 23 + "step()" + ")" * 23 + " > 1",
        "not " * 22 + "step() > 1",
    ],
    ids=range(4),
)
def test_the_largest_conditions_of_the_first_release_work(when):
    assert accepted_or_refused(when)


@pytest.mark.parametrize("piece", ["(", "not ", "-", "abs(", "step() + ", "nonfinite() or ", '"\\'])
@pytest.mark.parametrize("count", [20, 70, 290, 3000, 100_000])
def test_depth_and_length_are_refused_or_work(piece, count):
    closing = ")" * count * piece.endswith("(")
    accepted_or_refused(f"{piece * count}step(){closing} > 1")


def test_no_text_breaks_the_parser_or_what_comes_after_it():
    words = [*expression.FUNCTIONS, *expression.COMPARISONS, *"()(),,+-*/=\"'\\\n\0é\ud800"]
    words += ["and", "or", "not", "any_trial(", "abs(", '"x"', "1", "0", "1e999", "1e308", "rank"]
    start = 'not any_trial( mean( "x" , 60 ) / - 2 < abs( last( "x" ) ) ) or silent_s( ) * 1 > 5'
    accepted = 0
    for seed in range(5000):
        rng, parts = random.Random(seed), start.split()
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(parts))
            parts[at : at + rng.randint(0, 1)] = rng.choices(words, k=rng.randint(0, 2))
        accepted += accepted_or_refused(" ".join(parts))
    assert 100 < accepted < 4000


def accepted_or_refused(when):
    try:
        story = Story(when)
    except ConfigError:
        return False
    run = story.start(0)
    for at in range(0, 200, 50):
        story.report(at, run, x=at)
    prometheus.translate([Alarm("a", when)])
    return True


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ({"name": ""}, "name is text"),
        ({"name": "a\x1b[2J"}, "control characters"),
        ({"when": lambda: True}, "must be text"),
        ({"for_s": -1}, "number of seconds"),
        ({"for_s": "5m"}, "number of seconds"),
        ({"for_s": float("nan")}, "number of seconds"),
        ({"dry_run": "false"}, "true or false"),
        ({"then": ["stop"]}, '"stop_trial"'),
        ({"then": ["scancel 123"]}, "list of arguments"),
        ({"then": [["scancel", 123]]}, "list of strings"),
        ({"then": ["teardown_cluster"]}, "cluster.yaml"),
        ({"then": ["arn:aws:sns:alerts"]}, "REGION:ACCOUNT:NAME"),
        ({"then": [lambda: None]}, "one argument"),
        ({"then": ["hooks.example/s3cr3t"]}, "not an action"),
        ({"then": ["https://hooks.example:port/s3cr3t"]}, "valid port"),
        ({"when": "any_trial(nonfinite())", "then": "stop_trial"}, "about one trial"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, hint):
    with pytest.raises(ConfigError) as caught:
        Alarm(**{"name": "a", "when": "nonfinite()", **arguments})

    assert hint in str(caught.value)
    assert "s3cr3t" not in str(caught.value)


def test_an_alarm_can_be_pickled_and_does_not_show_its_webhook():
    assert pickle.loads(pickle.dumps(LOADED)) == LOADED
    assert "hooks.example" in repr(LOADED) and "abc" not in repr(LOADED)


def test_making_an_alarm_loads_nothing_heavy():
    code = "import sys, otel_ml; otel_ml.Alarm('a', 'nonfinite()'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"pyarrow", "boto3", "ray", "numpy", "opentelemetry"} & set(loaded)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_file_loads_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "rules.toml").write_bytes(FILE.replace("\n", newline).encode(encoding))

    assert rules.load("rules.toml") == [LOADED]


@pytest.mark.parametrize(
    ("data", "hint"),
    [
        (FILE.replace('"précision"', "“précision”"), "curly quotes"),
        (FILE.replace("for_s =", "for_s\xa0="), "non-breaking"),
        (FILE.replace("for_s", "for"), "unknown key 'for'. Did you mean for_s?"),
        (FILE.replace("[[alarm]]", "[[alarms]]"), "Start each with [[alarm]]"),
        (FILE.replace("[[alarm]]", "[alarm]"), "Start each with [[alarm]]"),
        (FILE.replace('name = "précision"', ""), "Alarm 1 has no `name`"),
        (FILE.replace("120", '"120"'), "unquoted"),
        (FILE.replace('abc"', "abc"), "line 7"),
        ('[[alarm]]\nname = "a"\nwhen = "last("loss") > 1"', "single quotes"),
        (FILE + FILE, "Two alarms are named"),
        (FILE.encode("cp1252"), "Line 1 is not UTF-8"),
        (codecs.BOM_UTF8, "No alarm is found"),
        ("alarm = " + "[" * 5000, "nested too deeply"),
    ],
    ids=range(13),
)
def test_a_wrong_file_is_explained(tmp_path, data, hint):
    (tmp_path / "rules.toml").write_bytes(data if isinstance(data, bytes) else data.encode())

    with pytest.raises(ConfigError, match=r"^rules\.toml: ") as caught:
        rules.load("rules.toml")

    assert hint in str(caught.value)
    assert "abc" not in str(caught.value)


def test_no_damage_to_a_file_gives_another_exception(tmp_path):
    refused = 0
    for seed in range(1000):
        rng, data = random.Random(seed), bytearray(FILE.encode())
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 9)] = rng.choices(
            b"[]{}\"'=.,\n\\1 \0\xff", k=rng.randint(0, 3)
        )
        (tmp_path / "rules.toml").write_bytes(data)
        try:
            rules.load("rules.toml")
        except ConfigError:
            refused += 1
    assert 500 < refused < 1000


def test_the_example_loads():
    assert len(rules.load(ROOT / "examples/alarms.toml")) >= 5


@pytest.mark.parametrize(
    "line",
    [
        "a" + ".a" * 20_000 + " = 1",
        "." * 20_000,
        '"a"' + ' . "=,#"' * 20_000 + " = 1",
        "[[a" + ".''" * 20_000 + "]]",
        "x = ['#', {a" + ".a" * 20_000 + " = 1}]",
        'x = ["""a"""", {a' + ".a" * 20_000 + " = 1}]",
    ],
    ids=range(6),
)
def test_a_key_of_many_dots_is_refused_before_it_is_parsed(tmp_path, line):
    (tmp_path / "rules.toml").write_text(f"a = '''\n'''\n{line}\n")

    with pytest.raises(ConfigError, match="Line 3 has too many dots"):
        rules.load("rules.toml")


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_text_and_comments_and_runs_of_line_ends_are_fine(tmp_path, quote):
    name = "a." * 50
    text = f"# it's {name}\n[[alarm]]\nname = {quote}{name}{quote}\nwhen = 'nonfinite()'"
    (tmp_path / "rules.toml").write_bytes(text.encode() + b"\r" * 200_000)

    assert rules.load("rules.toml") == [Alarm(name, "nonfinite()")]
