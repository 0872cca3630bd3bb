"""The bottom layer: files, caches, processes and resources. It imports nothing from the six folders."""

import os

USER_HOME = "FRAMEBANK_USER_HOME"
"""The variable that holds the user's HOME where Ray was started with another, as jobs/runners/private_ray.py tells."""

# Whatever Ray starts inherits its HOME. Every actor, task and submitted job comes here before it looks for credentials.
if USER_HOME in os.environ:
    os.environ["HOME"] = os.environ.pop(USER_HOME)
