"""`make test` does not install torch, so the module that needs it may have to be left out."""

from importlib.util import find_spec

collect_ignore = [] if find_spec("stable_baselines3") else ["bmdp_fast/integrations/sb3.py"]
