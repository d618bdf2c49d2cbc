# The environment of `make test-oldest`: the lowest version of each dependency in pyproject.toml.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch=2.8.0=cpu_generic*
  - torchvision=0.23.0=cpu*
  - numpy=2.0
  - pip
  - pip:
      - accelerate==1.12.0
      - chardet==7.8.0
      - clevercsv==0.8.5
      - datasets==4.7.0
      - filelock==3.13.*
      - huggingface-hub==1.23.0
      - jinja2==3.1.*
      - joblib==1.4.*
      - markupsafe==3.0.*
      - matplotlib==3.10.0
      - openpyxl==3.1.*
      - optuna==4.2.*
      - pillow==11.3.0
      - psutil==6.0.0
      - pyarrow==21.0.0
      - pyyaml==6.0.*
      - rich==13.9.*
      - safetensors==0.8.0
      - scikit-learn==1.6.0
      - scipy==1.15.0
      - sentence-transformers==6.3.0
      - tokenizers==0.23.1
      - transformers==5.17.0
      - typer==0.26.0
      # The extras.
      - lightning==2.6.0
      - ray==2.50.*
      - sacrebleu==2.5.0
      - sacremoses==0.1.*
      - sentencepiece==0.2.*
      - timm==1.0.23
      # Only the tests need these.
      - hypothesis
      - peft==0.22.0
      - pytest
      - pytest-xdist
      - torch-geometric==2.8.*
      - trl==1.20.0
