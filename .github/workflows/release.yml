# Builds the source archive and, from it, a wheel for each platform, which is then tested on that platform.
# A tag such as v0.3.0 attaches them to a GitHub release. See docs/install.md.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install build && python -m build --sdist
      - name: The tag names this version
        if: github.ref_type == 'tag'
        run: test -f "dist/grt_embedding-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist

  wheel:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-latest, target: x86_64-linux-gnu.2.28 }
          - { runner: ubuntu-24.04-arm, target: aarch64-linux-gnu.2.28 }
          - { runner: macos-latest, target: aarch64-macos.13.0 }
          - { runner: windows-latest, target: x86_64-windows-gnu }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - uses: actions/download-artifact@v8
        with:
          name: sdist
          path: sdist
      - run: pip wheel --no-deps --wheel-dir dist sdist/*.tar.gz
        env:
          GRT_ENGINE_TARGET: ${{ matrix.target }}
      - name: Test the wheel
        run: |
          pip install dist/*.whl hypothesis pytest
          grt similarity "A man plays a guitar." "Someone is making music." "Stocks fell today."
          pytest tests/engine -m "not slow"
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.target }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
