"""Users of a model's Service, with the real `openai` client and no retries."""

import secrets
import threading
import time

import openai

from breakeven_operator.kinds import SERVICE

SHARED = "You answer questions about the handbook, which says: " + "Be kind and brief. " * 40


def client_of(model, key=None):
    address = model.child(SERVICE)["spec"]["clusterIP"]
    key = key or model.cluster.secret(model.namespace, f"{model.name}-api-keys")["default"]
    return openai.OpenAI(
        base_url=f"http://{address}:8000/v1",
        api_key=key,
        max_retries=0,
        timeout=60,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


class Traffic:
    """Asks for completions until its block ends, and none may fail.

    Every second user streams. The others keep their connections alive.
    """

    def __init__(self, model, prefix="", users=2, tokens=8):
        self.prefix = prefix
        self.served = 0
        self._model, self._tokens, self._failures = model, tokens, []
        self._clients = [client_of(model) for _ in range(users)]
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._send, args=[client, number % 2])
            for number, client in enumerate(self._clients)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        for client in self._clients:
            client.close()
        print(f"{self._model.name}: {self.served} served, {len(self._failures)} failed")
        assert self.served
        assert not self._failures

    def _send(self, client, stream):
        while not self._stop.is_set():
            try:
                self._complete(client, stream)
                self.served += 1
            except Exception as error:
                self._failures.append(f"{time.strftime('%X')} {error!r} {error.__cause__!r}")
                self._stop.wait(0.2)

    def _complete(self, client, stream):
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = client.completions.create(
            model=self._model.name,
            prompt=self.prefix + secrets.token_hex(100),
            max_tokens=self._tokens,
            extra_body={"ignore_eos": True},
            **streaming,
        )
        *_, last = reply if stream else [reply]
        assert last.usage.completion_tokens == self._tokens
