"""Run folders, and starting, following and stopping the worker."""
