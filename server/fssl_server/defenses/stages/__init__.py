"""Checks and repairs that go with any rule."""
