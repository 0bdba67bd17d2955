"""Run as a child process, which can be given a time limit and keeps Ray out of its parent."""

import sys


def main(action: str, target: str) -> None:
    if action == "teardown_cluster":
        from ray.autoscaler.sdk import teardown_cluster

        teardown_cluster(target)
        print("the cluster is torn down")
    else:
        from ray.job_submission import JobSubmissionClient

        running = JobSubmissionClient().stop_job(target)
        print("the job is asked to stop" if running else "the job had already ended")


if __name__ == "__main__":
    main(*sys.argv[1:])
