"""The validator refuses what AWS refuses and moto takes, so passing it means something."""

import json
import math
import time

import pytest
from botocore import UNSIGNED
from botocore.exceptions import ClientError

from support.aws import Aws


@pytest.fixture(scope="module")
def cloud():
    with Aws() as running:
        yield running


@pytest.fixture(scope="module")
def cloudwatch(cloud):
    return cloud.client("cloudwatch", parameter_validation=False)


def datum(**changes):
    whole = {"MetricName": "loss", "Value": 1.0, **changes}
    return {key: value for key, value in whole.items() if value is not None}


def dimensions(*values):
    return [{"Name": f"d{at}", "Value": value} for at, value in enumerate(values)]


def statistics(**changes):
    return {"Minimum": 1, "Maximum": 2, "Sum": 3, "SampleCount": 2, **changes}


BAD_DATA = {
    "1,001 datums": [datum()] * 1001,
    "over 1 MB": [datum(Dimensions=dimensions("x" * 1024))] * 1000,
    "31 dimensions": [datum(Dimensions=dimensions(*"x" * 31))],
    "non-ASCII dimension": [datum(Dimensions=dimensions("é"))],
    "blank dimension": [datum(Dimensions=dimensions("  "))],
    "control character": [datum(Dimensions=dimensions("a\n"))],
    "long dimension": [datum(Dimensions=dimensions("x" * 1025))],
    "colon": [datum(Dimensions=[{"Name": ":a", "Value": "b"}])],
    "long name": [datum(MetricName="x" * 256)],
    "NaN": [datum(Value=math.nan)],
    "infinity": [datum(Value=math.inf)],
    "1e200": [datum(Value=1e200)],
    "1e-200": [datum(Value=1e-200)],
    "large sum": [datum(Value=None, StatisticValues=statistics(Sum=1e200))],
    "no samples": [datum(Value=None, StatisticValues=statistics(SampleCount=0))],
    "151 values": [datum(Value=None, Values=list(range(151)))],
    "no value": [datum(Value=None)],
    "two forms": [datum(StatisticValues=statistics())],
    "15 days old": [datum(Timestamp=time.time() - 15 * 86400)],
    "a day ahead": [datum(Timestamp=time.time() + 86400)],
    "resolution 7": [datum(StorageResolution=7)],
    "watts": [datum(Unit="Watts")],
    "one bad among good": [datum(), datum(Value=1e200), datum()],
}


def refused(cloud, call, **request):
    passed, invalid = len(cloud.requests), len(cloud.invalid)
    with pytest.raises(ClientError):
        call(**request)
    return (len(cloud.requests), len(cloud.invalid)) == (passed, invalid + 1)


@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_metric_data_is_refused_whole(cloud, cloudwatch, case):
    assert refused(cloud, cloudwatch.put_metric_data, Namespace="N", MetricData=BAD_DATA[case])


def test_a_reserved_namespace_is_refused(cloud, cloudwatch):
    assert refused(cloud, cloudwatch.put_metric_data, Namespace="AWS/EC2", MetricData=[datum()])


def test_data_at_the_limits_is_accepted_and_matched_by_all_its_dimensions(cloud, cloudwatch):
    edge = datum(MetricName="x" * 255, Value=2.0**360, Dimensions=dimensions(*["x" * 1024] * 30))

    cloudwatch.put_metric_data(
        Namespace="N", MetricData=[edge, *[datum(Dimensions=dimensions("a", "b"))] * 999]
    )

    assert len(cloud.datums("loss", d0="a", d1="b")) == 999
    assert cloud.datums("loss", d0="a") == []


def metric(name="m0", period=60, stat="Average"):
    named = {"Namespace": "N", "MetricName": "loss"}
    return {
        "Id": name,
        "MetricStat": {"Metric": named, "Period": period, "Stat": stat},
        "ReturnData": False,
    }


def alarm(expression="IF(m0 > 1 AND m0 < 9, 1, 0)", metrics=None, **changes):
    return {
        "AlarmName": "a",
        "Metrics": [*(metrics or [metric()]), {"Id": "e", "Expression": expression}],
        "EvaluationPeriods": 1,
        "Threshold": 0,
        "ComparisonOperator": "GreaterThanThreshold",
        **changes,
    }


BAD_ALARMS = {
    "period 45": alarm(metrics=[metric(period=45)]),
    "two periods": alarm(metrics=[metric(), metric("m1", 120)]),
    "11 metrics": alarm(metrics=[metric(f"m{at}") for at in range(11)]),
    "capital id": alarm("M0", [metric("M0")]),
    "no such statistic": alarm(metrics=[metric(stat="Last")]),
    "nonsense": alarm("m0 >"),
    "unknown id": alarm("m7 > 1"),
    "two results": alarm(metrics=[{**metric(), "ReturnData": True}]),
    "over a day": alarm(EvaluationPeriods=1441),
    "missing data": alarm(TreatMissingData="zero"),
    "webhook": alarm(AlarmActions=["https://hooks.example/abc"]),
    "EC2 action": alarm(AlarmActions=["arn:aws:automate:us-east-1:ec2:stop"]),
    "6 actions": alarm(AlarmActions=[f"arn:aws:sns:us-east-1:1:t{at}" for at in range(6)]),
}


@pytest.mark.parametrize("case", BAD_ALARMS)
def test_a_bad_alarm_is_refused(cloud, cloudwatch, case):
    cloudwatch.put_metric_alarm(**alarm())

    assert refused(cloud, cloudwatch.put_metric_alarm, **BAD_ALARMS[case])


def widget(rows=1, **changes):
    properties = {"region": "us-east-1", "metrics": [["N", "loss"]] * rows}
    return {"type": "metric", "properties": properties, **changes}


@pytest.mark.parametrize(
    ("name", "widgets"),
    [
        ("a b", [widget()]),
        ("a", [widget(x=20, width=8)]),
        ("a", [widget(501)]),
        ("a", [widget(500)] * 6),
        ("a", [widget(properties={"metrics": [["N", "loss"]]})]),
    ],
)
def test_a_bad_dashboard_is_refused(cloud, cloudwatch, name, widgets):
    cloudwatch.put_dashboard(DashboardName="a", DashboardBody=json.dumps({"widgets": [widget()]}))

    body = json.dumps({"widgets": widgets})
    assert refused(cloud, cloudwatch.put_dashboard, DashboardName=name, DashboardBody=body)


def test_s3_refuses_long_keys_wrong_checksums_and_unsigned_requests(cloud):
    put = cloud.client("s3").put_object

    assert refused(cloud, put, Bucket=cloud.bucket, Key="é" * 513)
    assert refused(cloud, put, Bucket=cloud.bucket, Key="k", ContentMD5="A" * 22 + "==")
    with pytest.raises(ClientError, match="MissingAuthenticationToken"):
        cloud.client("s3", signature_version=UNSIGNED).put_object(Bucket=cloud.bucket, Key="k")
    assert cloud.keys() == []
