"""Switches off the patch set that WITHOUT_FIX names, as `module:NAME`.

With this folder on PYTHONPATH, every Python process runs this file first: servers and workers too.
"""

import os

import wrapt

MODULE, NAME = os.environ["WITHOUT_FIX"].split(":")
wrapt.register_post_import_hook(lambda module: getattr(module, NAME).patches.clear(), MODULE)
