# Builds every variant of kernels-community/grt with kernel-builder, and publishes them to the Hub.
# Set the repository variable KERNEL_REPO (such as my-org/grt) and the secret HF_TOKEN. See docs/gpu.md.
name: Kernels

on:
  push:
    tags: ["kernels-v*"]
  workflow_dispatch:
    inputs:
      publish:
        description: Publish the builds to the Hub
        type: boolean
        default: false

permissions:
  contents: read

concurrency: kernels

env:
  KERNEL_BUILDER: nix run --accept-flake-config --inputs-from . kernel-builder#kernel-builder -- # pinned in flake.nix

defaults:
  run:
    working-directory: kernels-community/grt

jobs:
  variants:
    runs-on: ubuntu-latest
    outputs:
      builds: ${{ steps.list.outputs.builds }}
    steps:
      - uses: actions/checkout@v7
      - uses: cachix/install-nix-action@v31
        with:
          extra_nix_config: sandbox = true
      - run: $KERNEL_BUILDER check-config
      # One job for each Linux variant: a runner's disk does not hold all the toolkits. Metal builds on its own.
      - id: list
        shell: bash
        run: |
          builds=$($KERNEL_BUILDER list-variants | jq -Rcn '
            [inputs | select(endswith("x86_64-linux")) | {runner: "ubuntu-latest", variant: .}]
            + [{runner: "macos-26", variant: ""}]')
          echo "builds=$builds" >> "$GITHUB_OUTPUT"

  build:
    needs: variants
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.variants.outputs.builds) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
      - if: runner.os == 'Linux'
        name: Free disk space for the toolkit
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/hostedtoolcache
      - if: runner.os == 'macOS'
        run: xcodebuild -downloadComponent MetalToolchain
      - uses: cachix/install-nix-action@v31
        with:
          # kernel-builder rejects any other setting on Linux. On macOS the Metal compiler lies outside the sandbox.
          extra_nix_config: sandbox = ${{ runner.os == 'Linux' && 'true' || 'relaxed' }}
      - uses: cachix/cachix-action@v17
        with:
          name: huggingface
      # A build of all variants at once also fills in the card, and fails because build.toml names no Hub repo.
      - name: Build one variant at a time
        env:
          VARIANT: ${{ matrix.variant }}
        run: |
          mkdir "$RUNNER_TEMP/built"
          for variant in ${VARIANT:-$($KERNEL_BUILDER list-variants)}; do
            $KERNEL_BUILDER build -L --variant "$variant"
            cp -RL result/* "$RUNNER_TEMP/built"
          done
      - uses: actions/upload-artifact@v7
        with:
          name: kernel-${{ matrix.variant || 'macos' }}
          path: ${{ runner.temp }}/built
          if-no-files-found: error

  publish:
    if: github.event_name == 'push' || inputs.publish
    needs: build
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: cachix/install-nix-action@v31
        with:
          extra_nix_config: sandbox = true
      - uses: actions/download-artifact@v8
        with:
          pattern: kernel-*
          merge-multiple: true
          path: kernels-community/grt/build
      - name: Upload the builds to v1, and the card beside them to main
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          KERNEL_REPO: ${{ vars.KERNEL_REPO }}
        run: |
          : "${KERNEL_REPO:?set the repository variable KERNEL_REPO}"
          sed "s|{{ repo_id }}|$KERNEL_REPO|g; s|{{ version }}|1|g" CARD.md > build/CARD.md
          $KERNEL_BUILDER upload --repo-id "$KERNEL_REPO"
