# NVIDIA's PyTorch image holds torch, Transformer Engine, flash-attn and apex, built for each other.
# Each release of Megatron-core is developed on one such image: change the two together (docs/guides/gpu.md).
ARG BASE=nvcr.io/nvidia/pytorch:25.11-py3
FROM ${BASE}
ARG MEGATRON_CORE=0.16.1

# The image's own constraints pin packages that hdtrain needs newer. These pin only what was compiled together.
COPY docker/compiled.py /opt/hdtrain/docker/
RUN python /opt/hdtrain/docker/compiled.py > /opt/compiled.txt
ENV PIP_CONSTRAINT=/opt/compiled.txt

COPY . /opt/hdtrain
WORKDIR /opt/hdtrain
# On Hopper, DeltaNet's backward pass needs tilelang with a Triton before 3.7.1.
RUN python -m pip install --no-cache-dir "megatron-core==${MEGATRON_CORE}" --editable '.[deltanet,eval,s3,tensorboard]' \
    'flash-linear-attention[tilelang]' pytest \
    && python docker/compiled.py | diff /opt/compiled.txt - \
    && hdtrain --version

CMD ["hdtrain", "doctor"]
