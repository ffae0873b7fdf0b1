"""The names of real detectors' classes and submodules, as their published source gives them.

These are facts to test the presets' signatures against, so never edit one to fit a signature.
Each list of children is whole. Nested ones are given only where a signature looks that deep.
"""

from typing import NamedTuple

from torch import nn


class Published(NamedTuple):
    preset: str | None
    source: str  # GitHub repository, commit and files.
    classes: str
    children: str
    nested: dict[str, str] | None = None

    def skeleton(self, class_name):
        model = type(class_name, (nn.Module,), {})()
        for path, names in {"": self.children, **(self.nested or {})}.items():
            for name in names.split():
                model.get_submodule(path).add_module(name, nn.Module())
        return model


SAM = "image_encoder prompt_encoder mask_decoder"
SAM_DECODER = (
    "transformer iou_token mask_tokens output_upscaling output_hypernetworks_mlps "
    "iou_prediction_head"
)
PRANET = (
    "resnet rfb2_1 rfb3_1 rfb4_1 agg1 ra4_conv1 ra4_conv2 ra4_conv3 ra4_conv4 ra4_conv5 "
    "ra3_conv1 ra3_conv2 ra3_conv3 ra3_conv4 ra2_conv1 ra2_conv2 ra2_conv3 ra2_conv4"
)
ZOOMNEXT = Published(
    "zoomnext",
    "lartpang/ZoomNeXt e742cc3 methods/zoomnext/{zoomnext,ops}.py",
    "RN50_ZoomNeXt PvtV2B2_ZoomNeXt PvtV2B3_ZoomNeXt PvtV2B4_ZoomNeXt PvtV2B5_ZoomNeXt "
    "EffB1_ZoomNeXt EffB4_ZoomNeXt",
    "encoder tra_5 siu_5 hmu_5 tra_4 siu_4 hmu_4 tra_3 siu_3 hmu_3 tra_2 siu_2 hmu_2 "
    "tra_1 siu_1 hmu_1 normalizer predictor",
    {"normalizer": "mean std"},  # Buffers, in the real one.
)

PUBLISHED = {
    "CamoFormer": Published(
        "camoformer",
        "HVision-NKU/CamoFormer 5f924a9 "
        "model/{CamoFormer,encoder/pvtv2_encoder,decoder/decoder_p}.py",
        "CamoFormer",
        "encoder decoder",
        {
            "encoder": "patch_embed1 patch_embed2 patch_embed3 patch_embed4 "
            "block1 norm1 block2 norm2 block3 norm3 block4 norm4",
            "decoder": "side_conv1 side_conv2 side_conv3 side_conv4 conv_block fuse1 fuse2 fuse3 "
            "MSA5 MSA4 MSA3 MSA2 predtrans1 predtrans2 predtrans3 predtrans4 predtrans5",
        },
    ),
    "Spider": Published(
        "spider",
        "Xiaoqi-Zhao-DLUT/Spider-UniCDSeg 7892124 model/DBS_group_prompt.py",
        "Spider_ConvNeXt Spider_Swin Spider_fast_prompt_infer",
        "bkbone bkbone_prompt dem5 dem4 dem3 dem2 output4 output3 proj cross_atten3",
    ),
    "DSAM": Published(
        "dsam",
        "guobaoxiao/DSAM 802adc9 segment_anything/modeling/sam.py",
        "Sam",
        f"{SAM} pvt BC DWT ME loop_finer",
    ),
    "SAM-TTT": Published(
        "sam_ttt",
        "guobaoxiao/SAM-TTT 372e891 segment_anything/modeling/sam.py",
        "Sam",
        f"{SAM} DWT ME routefuse",
    ),
    "SAM in transformers": Published(
        "sam",
        "huggingface/transformers cbeb5d0 src/transformers/models/sam/modeling_sam.py",
        "SamModel",
        "shared_image_embedding vision_encoder prompt_encoder mask_decoder",
    ),
    "MAS-SAM": Published(
        "mas_sam",
        "Drchip61/MAS-SAM a07d826 "
        "MAS-SAM/{sam_lora_image_encoder,segment_anything/modeling/{sam,mask_decoder}}.py",
        "LoRA_Sam",
        "adapter sam",
        {
            "sam": SAM,
            "sam.mask_decoder": f"{SAM_DECODER} desam",
            "sam.mask_decoder.desam": "de12_ de9_ de6_ de3_ de12 de9 de6 de3 hyper hyper_up1 "
            "hyper_up2 hyper_up3 up1 up2 up3 fu1 fu2 fu3 fu4 pre4 pre3 pre2 pre1 pre_final",
        },
    ),
    "Dual-SAM": Published(
        "dual_sam",
        "Drchip61/Dual_SAM 5f38d57 sam_lora_image_encoder_modi.py",
        "LoRA_Sam",
        "adapter1 adapter2 desam global_adapter sam",
    ),
    "SINet-V2": Published(
        "sinet_v2",
        "GewelsJI/SINet-V2 5b9844c lib/Network_Res2Net_GRA_NCD.py",
        "Network",
        "resnet rfb2_1 rfb3_1 rfb4_1 NCD RS5 RS4 RS3",
    ),
    "PraNet": Published(
        "pranet", "DengPingFan/PraNet 95f12bd lib/PraNet_Res2Net.py", "PraNet", PRANET
    ),
    "PFNet": Published(
        "pfnet",
        "Mhaiyang/CVPR2021_PFNet 2c4cab0 PFNet.py",
        "PFNet",
        "layer0 layer1 layer2 layer3 layer4 cr4 cr3 cr2 cr1 positioning focus3 focus2 focus1",
    ),
    "FEDER": Published(
        "feder",
        "ChunmingHe/FEDER fac6b2a lib/Network.py",
        "Network",
        "shared_encoder GCM3 GPM REM11 LL_down dePixelShuffle one_conv_f4_ll one_conv_f1_hh",
    ),
    "DGNet": Published(
        "dgnet",
        "GewelsJI/DGNet 1ecc47a lib_pytorch/lib/DGNet.py",
        "DGNet",
        "context_encoder texture_encoder dr3 dr4 dr5 git ncd upsample",
    ),
    "HitNet": Published(
        "hitnet",
        "HUuxiaobin/HitNet 2ffd660 lib/pvt.py",
        "Hitnet",
        "backbone Translayer2_0 Translayer2_1 Translayer3_1 Translayer4_1 ca sa SAM down05 "
        "out_SAM out_CFM decoder_level4 decoder_level3 decoder_level2 upsample downsample_4 "
        "upsample_4 conv4 decoder_level1 compress_out compress_out2",
    ),
    "ZoomNeXt": ZOOMNEXT,
    # Without the children that its configuration can switch off, which no signature may need.
    "BiRefNet": Published(
        "birefnet",
        "ZhengPeng7/BiRefNet 25cb930 models/birefnet.py",
        "BiRefNet",
        "bb decoder",
        {
            "decoder": "decoder_block4 decoder_block3 decoder_block2 decoder_block1 conv_out1 "
            "lateral_block4 lateral_block3 lateral_block2"
        },
    ),
    # Relatives that share a class name or children with one above, and have no preset.
    "RUN": Published(
        None,
        "ZRH-AHU/RUN c69f51e lib/Network.py",
        "Network",
        "shared_encoder GCM3 GPM REM11 cam sam adjustIllu_model pipeline IAF CAF conv3_fea "
        "conv_final conv_b conv_final2",
    ),
    "Camouflageator": Published(
        None,
        "ChunmingHe/Camouflageator 49f8766 lib/Network.py",
        "Network",
        "shared_encoder GCM GPM REM REM2 REM3 REM4 REM5 REM6 REM7",
    ),
    "MCIFNet": Published(
        None,
        "dongbo811/MCIFNet 955a18f lib/Network_Res2Net_GRA_NCD.py",
        "Network",
        "resnet dmc4_1 dmc3_1 dmc2_1 dmc1_1 NCD",
    ),
    "CRANet": Published(None, "DengPingFan/PraNet 95f12bd lib/PraNet_ResNet.py", "CRANet", PRANET),
    "SAM": Published(
        None,
        "facebookresearch/segment-anything 28a9f5d segment_anything/modeling/sam.py",
        "Sam",
        SAM,
    ),
    "SAMed": Published(
        None,
        "hitachinsk/SAMed e351840 "
        "{sam_lora_image_encoder,segment_anything/modeling/{sam,mask_decoder}}.py",
        "LoRA_Sam",
        "sam",
        {"sam": SAM, "sam.mask_decoder": SAM_DECODER},
    ),
    # With input_norm=False it no longer takes the preset's pixels in [0, 1].
    "ZoomNeXt without its normaliser": ZOOMNEXT._replace(preset=None, nested=None),
}
