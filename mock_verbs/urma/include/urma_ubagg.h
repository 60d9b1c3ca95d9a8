#pragma once

// The part of the bonding provider's interface that the mock implements. See urma_api.h.

enum bondp_user_ctl_opcode_t : unsigned { BONDP_USER_CTL_SET_BONDING_MODE = 7 };
enum bondp_bonding_mode_t : unsigned { BONDP_BONDING_MODE_STANDALONE };
enum bondp_bonding_level_t : unsigned { BONDP_BONDING_LEVEL_IODIE, BONDP_BONDING_LEVEL_PORT };

struct bondp_set_bonding_mode_in_t {
  bondp_bonding_mode_t bonding_mode;
  bondp_bonding_level_t bonding_level;
};
