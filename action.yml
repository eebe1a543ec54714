name: Foothill
description: Runs a program written for Ascend NPUs on the runner's CPU, and fails on what would fail on a chip.

inputs:
  run:
    description: >-
      What follows `foothill run --strict`, such as `train.py --steps 2` or `-m pytest tests`.
      Quotes group words, and nothing is expanded. If empty, Foothill is only installed.
    default: ""
  python:
    description: The interpreter that has the job's PyTorch.
    default: python
  working-directory:
    description: Where the program runs.
    default: .

runs:
  using: composite
  steps:
    - name: Name the wheel for this job's PyTorch
      id: wheel
      shell: bash
      env:
        FOOTHILL_ACTION_PYTHON: ${{ inputs.python }}
      run: |
        key=$("$FOOTHILL_ACTION_PYTHON" "$GITHUB_ACTION_PATH/tools/wheel_key.py")
        echo "key=$key" >> "$GITHUB_OUTPUT"
        echo "folder=$RUNNER_TEMP/$key" >> "$GITHUB_OUTPUT"

    - name: Restore the wheel
      id: cache
      uses: actions/cache/restore@v4
      with:
        key: ${{ steps.wheel.outputs.key }}
        path: ${{ steps.wheel.outputs.folder }}

    - name: Build the wheel
      if: steps.cache.outputs.cache-hit != 'true'
      shell: bash
      env:
        FOOTHILL_ACTION_PYTHON: ${{ inputs.python }}
        FOOTHILL_ACTION_FOLDER: ${{ steps.wheel.outputs.folder }}
      run: |
        "$FOOTHILL_ACTION_PYTHON" "$GITHUB_ACTION_PATH/tools/build_wheel.py" --out "$FOOTHILL_ACTION_FOLDER"

    # Saved at once, since actions/cache would save nothing from a job that a hazard fails.
    - name: Save the wheel
      if: steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        key: ${{ steps.wheel.outputs.key }}
        path: ${{ steps.wheel.outputs.folder }}

    - name: Install Foothill
      shell: bash
      env:
        FOOTHILL_ACTION_PYTHON: ${{ inputs.python }}
        FOOTHILL_ACTION_FOLDER: ${{ steps.wheel.outputs.folder }}
      run: |
        "$FOOTHILL_ACTION_PYTHON" -m pip install "$FOOTHILL_ACTION_FOLDER"/foothill-*.whl

    - name: Run the program
      if: inputs.run != ''
      shell: bash
      env:
        FOOTHILL_ACTION_PYTHON: ${{ inputs.python }}
        FOOTHILL_ACTION_RUN: ${{ inputs.run }}
        FOOTHILL_ACTION_FOLDER: ${{ inputs.working-directory }}
      run: |
        exec "$FOOTHILL_ACTION_PYTHON" -c '
        import os, shlex, sys
        words = shlex.split(os.environ.pop("FOOTHILL_ACTION_RUN"))
        os.chdir(os.environ.pop("FOOTHILL_ACTION_FOLDER"))
        os.execv(sys.executable, [sys.executable, "-m", "foothill", "run", "--strict", *words])'
