"""A local S3 server, for models named by `s3://` URIs."""

import os
from unittest import mock

import boto3
from moto.s3.models import s3_backends
from moto.server import ThreadedMotoServer

BUCKET = "models"


class ObjectStore:
    """`env` points a vLLM at this server and nowhere else; `client` is a boto3 client for it."""

    def __init__(self, cache, host="127.0.0.1"):
        self._server = ThreadedMotoServer(host, port=0, verbose=False)
        self._server.start()
        endpoint = "http://{}:{}".format(*self._server.get_host_and_port())
        self.env = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_SESSION_TOKEN": "test",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "RUNAI_STREAMER_S3_ENDPOINT": endpoint,
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
            # vLLM keeps a model's small files here, by URI, and would find those of an earlier run.
            "VLLM_ASSETS_CACHE": str(cache),
        }
        with mock.patch.dict(os.environ, self.env):
            self.client = boto3.Session().client("s3")
        self.client.create_bucket(Bucket=BUCKET)

    def upload(self, folder, name="model"):
        """Returns the model's URI."""
        for file in folder.iterdir():
            self.client.put_object(Bucket=BUCKET, Key=f"{name}/{file.name}", Body=file.read_bytes())
        return f"s3://{BUCKET}/{name}"

    def close(self):
        # moto keeps its buckets in globals, which outlive the server.
        s3_backends.reset()
        self.client.close()
        self._server.stop()
