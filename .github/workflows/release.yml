name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        torch: [2.7.1, 2.8.0, 2.9.0, 2.9.1, 2.10.0, 2.11.0, 2.12.0, 2.12.1, 2.13.0, 2.14.0, 2.14.1]
        python: [cp310, cp311, cp312, cp313]
        machine: [x86_64, aarch64]
        # PyTorch's own build images, so that a wheel needs no newer system than PyTorch does.
        include:
          - machine: x86_64
            runner: ubuntu-24.04
            image: pytorch/manylinux2_28-builder:cpu
          - machine: aarch64
            runner: ubuntu-24.04-arm
            image: pytorch/manylinux2_28_aarch64-builder:cpu-aarch64
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    env:
      PYTHON: /opt/python/${{ matrix.python }}-${{ matrix.python }}/bin/python
      TORCH: ${{ matrix.torch }}
      # The index of PyTorch's CPU builds saves gigabytes a job, if the repository names it.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
    steps:
      - uses: actions/checkout@v5
      - name: Build
        run: |
          "$PYTHON" tools/build_wheel.py --torch "$TORCH" --out dist
      - name: Install it in a new environment, and run the demo
        run: tools/test_install.sh "$RUNNER_TEMP/install" dist/foothill-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.torch }}-${{ matrix.python }}-${{ matrix.machine }}
          path: dist/foothill-*.whl
          if-no-files-found: error

  action:
    runs-on: ubuntu-24.04
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install torch==2.10.0
      - uses: ./
        with:
          run: -m foothill demo

  publish:
    if: github.ref_type == 'tag'
    needs: [wheel, action]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: wheel-*
          merge-multiple: true
          path: dist
      - name: Attach the wheels to the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*.whl
