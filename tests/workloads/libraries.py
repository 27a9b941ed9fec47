"""Real client libraries, hung. They talk to server.py and to nothing else.

Their own timeouts are switched off or made long: the cases are about a wait that outlasts the window.
"""

import os

from harness import FOREVER, main

LONG_TIMEOUT = 86_400


def isolate(job):
    """Keep the machine's proxies, credentials and caches out of it."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "HF_", "HUGGING")):
            del os.environ[name]
    os.environ.update(
        HOME=str(job.dir),
        AWS_EC2_METADATA_DISABLED="true",
        HF_HOME=str(job.dir / "huggingface"),
        HF_ENDPOINT=f"http://{job.server}",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_XET="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        HF_HUB_DOWNLOAD_TIMEOUT=str(LONG_TIMEOUT),
    )


def silent_requests(job):
    isolate(job)
    import requests

    job.begin()
    requests.get(job.url("silent"))


def silent_aiohttp(job):
    isolate(job)
    import asyncio

    import aiohttp

    async def fetch():
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.get(job.url("silent")) as response,
        ):
            await response.read()

    job.begin()
    asyncio.run(fetch())


def silent_boto3(job):
    isolate(job)
    import boto3
    from botocore.config import Config

    s3 = boto3.client(
        "s3",
        endpoint_url=job.url("silent"),
        region_name="test",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=Config(read_timeout=LONG_TIMEOUT, s3={"addressing_style": "path"}),
    )
    job.begin()
    s3.get_object(Bucket="models", Key="model.bin")["Body"].read()


def silent_huggingface(job):
    isolate(job)
    from huggingface_hub import hf_hub_download

    job.begin()
    hf_hub_download("test/model", "model.bin", endpoint=job.url("silent"), token=False)


def filelock_polling(job):
    """Wants the lock that `waits.py idle-lock-holder` holds in the same --dir."""
    from filelock import FileLock

    job.begin()
    job.log_steps()
    job.last_words("waiting for the dataset lock")
    FileLock(job.dir / "dataset.lock").acquire(timeout=FOREVER)


if __name__ == "__main__":
    main(silent_requests, silent_aiohttp, silent_boto3, silent_huggingface, filelock_polling)
