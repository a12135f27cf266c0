"""python ask_a_server.py COMMAND...: starts a server on port 8000, and prints its answers to the chats in $REQUESTS."""

import json
import os
import subprocess
import sys
import time

import openai

client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key=os.environ["HDTRAIN_API_KEY"], max_retries=0)
found = {}
with subprocess.Popen(sys.argv[1:], stdout=sys.stderr) as server:
    try:
        while "name" not in found:
            assert server.poll() is None
            try:
                found["name"] = client.models.list().data[0].id
            except openai.APIConnectionError:
                time.sleep(1)
        for request in json.loads(os.environ["REQUESTS"]):
            options = {"model": found["name"], "messages": request.pop("messages"), "extra_body": request}
            found.setdefault("choices", []).append(client.chat.completions.create(**options).choices[0].model_dump())
        try:
            client.with_options(api_key="wrong").models.list()
        except openai.AuthenticationError:
            found["needs_key"] = True
    finally:
        server.terminate()
print(json.dumps(found))
