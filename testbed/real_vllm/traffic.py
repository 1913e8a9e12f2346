"""A steady stream of requests to one server."""

import threading
import time

from testbed.processes import eventually

PROMPT = list(range(100, 240))
"""Longer than a block of the CPU's prefix cache."""
TOKENS = 24
OPTIONS = {"max_model_len": 256}


def fresh_answer(instance):
    """What `Traffic` would get from this `Instance`."""
    (answer,) = instance.answers(prompts=[PROMPT], tokens=TOKENS)
    return _flat(answer["logprobs"])


def _flat(steps):
    return [value for step in steps for value in sorted(step.values())]


class Traffic:
    """One request after another, so that no answer depends on its batch. Each is the top log-probabilities."""

    def __init__(self, server, prompt=PROMPT, tokens=TOKENS, pause=0):
        self._prompt, self._tokens, self._pause = prompt, tokens, pause
        self.answers, self.failures = [], []
        self.versions = []
        """Each answer's `X-Weights-Version`."""
        self._server = server.wait_ready(600)
        self._stopped = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Once the request in flight has been answered."""
        self._stopped = True
        self._thread.join(120)

    def next(self):
        """The answer to a request that begins after now."""
        wanted = len(self.answers) + 2
        eventually(lambda: self.failures or len(self.answers) >= wanted, 120)
        assert not self.failures, self.failures[0]
        return self.answers[wanted - 1]

    def _run(self):
        while not (self._stopped or self.failures):
            try:
                response = self._server.request(
                    120, prompt=self._prompt, max_tokens=self._tokens, logprobs=5, ignore_eos=True
                )
                self.versions.append(response.headers.get("X-Weights-Version"))
                self.answers.append(_flat(response.json()["choices"][0]["logprobs"]["top_logprobs"]))
            except Exception as error:  # noqa: BLE001 - for the test to look at
                self.failures.append(error)
            time.sleep(self._pause)
